//! What a statement resolves to beyond its own words: the views under it, and where its tables are.
//!
//! This is found from text alone. A statement that has finished is never planned again, and what it named may be gone.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};
use tailrace_common::Result;
use tailrace_sql::{Creation, Located, Script, Statement, TableName, hash, public_part};

use super::location::Location;
use super::{EntryRecord, StateFolder, StoredStatement};
use crate::access::with_environment;

/// The options that say which file, topic or table is meant.
const PLACE_OPTIONS: [&str; 5] = ["connector", "path", "topic", "topic-pattern", "table-name"];
/// The prefixes of the other options that select what is read or written.
const SELECTING_OPTIONS: [&str; 3] = ["url", "s3.endpoint", "scan."];

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Resolution {
    /// The names that the statement reads or writes, directly or not. A stored table, a stream and an unknown name have
    /// no referent.
    names: BTreeMap<String, Option<Referent>>,
    /// The working directory, if the statement has a relative path.
    directory: Option<Location>,
}

/// Hashes of a view or of a table outside the engine. No secret goes into any of them.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Referent {
    is_view: bool,
    /// The hash of the definition's words.
    words: u64,
    /// The hash of the [`PLACE_OPTIONS`].
    place: u64,
    /// The hash of the [`SELECTING_OPTIONS`], and of every option that has a `{{ NAME }}`.
    values: u64,
}

impl Resolution {
    /// Returns the resolution of a name that has no referent.
    fn unknown(name: &str) -> Resolution {
        Resolution { names: [(name.into(), None)].into(), directory: None }
    }

    /// Merges another resolution into this one. A name that already has a referent keeps it.
    pub fn add(&mut self, other: &Resolution) {
        for (name, referent) in &other.names {
            let known = self.names.entry(name.clone()).or_default();
            *known = known.or(*referent);
        }
        self.directory = self.directory.take().or_else(|| other.directory.clone());
    }

    pub fn has(&self, name: &str) -> bool {
        self.names.contains_key(name)
    }

    /// Compares the referents of the names that both could resolve.
    fn agrees(&self, other: &Resolution, agree: impl Fn(&Referent, &Referent) -> bool) -> bool {
        let pairs = self.names.iter().filter_map(|(name, referent)| referent.zip(*other.names.get(name)?));
        pairs.into_iter().all(|(a, b)| agree(&a, &b))
    }

    fn directories<'a>(&'a self, other: &'a Resolution) -> Option<(&'a Location, &'a Location)> {
        self.directory.as_ref().zip(other.directory.as_ref())
    }

    /// Returns true if a statement would do the same under either.
    pub fn is_same(&self, other: &Resolution) -> bool {
        self.has_same_views(other)
            && self.agrees(other, |a, b| (a.place, a.values) == (b.place, b.values))
            && self.directories(other).is_none_or(|(a, b)| a.is_same(b))
    }

    pub fn has_same_views(&self, other: &Resolution) -> bool {
        self.agrees(other, |a, b| !(a.is_view || b.is_view) || a.words == b.words)
    }

    /// Returns true if no definition under it has been edited.
    pub fn has_same_definitions(&self, other: &Resolution) -> bool {
        self.agrees(other, |a, b| a.words == b.words)
    }

    /// Returns true if it uses the tables that an earlier statement used, but for some that one of the two lacks.
    pub fn has_tables_of(&self, earlier: &Resolution) -> bool {
        let is_within = |inner: &Resolution, outer: &Resolution| {
            let mut tables = inner.names.iter().filter(|(_, referent)| !referent.is_some_and(|it| it.is_view));
            inner.names.is_empty() == outer.names.is_empty() && tables.all(|(name, _)| outer.has(name))
        };
        (is_within(self, earlier) || is_within(earlier, self))
            && self.agrees(earlier, |a, b| a.place == b.place)
            && self.directories(earlier).is_none_or(|(now, then)| now.is_same(then) || then.is_gone())
    }

    /// Returns a hash that tells this resolution from the others under which the same statement has finished.
    pub fn digest(&self) -> u64 {
        hash(serde_json::to_string(self))
    }
}

/// Links the statements from the `CREATE` of a name to its `DROP`, by merging their resolutions. If a statement that
/// uses the name is to run again, the table must be created and filled again, and then dropped. The statements that
/// read the table must run again if it is filled differently.
fn link_lifetime(name: &str, statements: &[&Located], resolutions: &mut [Resolution]) {
    let keeps_rows = matches!(&statements[0].statement, Statement::Create { what, .. } if what.has_rows());
    let fills = |index: usize| index == 0 || (keeps_rows && statements[index].statement.writes(name));
    let users = Vec::from_iter((0..statements.len()).filter(|index| resolutions[*index].has(name)));
    let mut all = Resolution::default();
    let mut contents = Resolution::default();
    for index in &users {
        all.add(&resolutions[*index]);
        if fills(*index) {
            contents.add(&resolutions[*index]);
        }
    }
    for index in users {
        resolutions[index].add(if fills(index) { &all } else { &contents });
    }
    resolutions[statements.len() - 1].add(&all);
}

/// Resolves the statements of a script in order.
pub struct StaticResolver<'a> {
    state: &'a StateFolder,
    directory: Location,
    /// Returns true for a stored definition that this script made. Such a definition counts only from its `CREATE` on,
    /// as it did in the first run.
    is_scripts: &'a dyn Fn(&StoredStatement) -> bool,
    /// What the script has defined so far, and what has been found in the state folder.
    defined: HashMap<String, Resolution>,
    stored: HashMap<String, Resolution>,
}

impl<'a> StaticResolver<'a> {
    pub fn new(state: &'a StateFolder, is_scripts: &'a dyn Fn(&StoredStatement) -> bool) -> Self {
        let directory = Location::new(".".as_ref(), state.store.path());
        StaticResolver { state, directory, is_scripts, defined: HashMap::new(), stored: HashMap::new() }
    }

    /// Resolves each statement of a script.
    pub fn script(&mut self, script: &Script, statements: &[&Located]) -> Result<Vec<Resolution>> {
        // For each name, `created` has the position of its last `CREATE` with all that it resolves to, and `dropped`
        // the position of its last `DROP`.
        let mut created = HashMap::<String, (usize, Resolution)>::new();
        let mut dropped = HashMap::<String, usize>::new();
        let mut resolutions = Vec::<Resolution>::new();
        for (index, located) in statements.iter().enumerate() {
            resolutions.push(self.resolve(script, located)?);
            match &located.statement {
                Statement::Create { name, replace, what, .. } => {
                    let name = name.to_lowercase();
                    let whole = created.entry(name.clone()).insert_entry((index, resolutions[index].clone()));
                    match dropped.remove(&name) {
                        // A snapshot is taken again only if the script says to discard the last one.
                        Some(drop) if what.has_rows() => resolutions[drop].add(&whole.get().1),
                        None if what.has_rows() && *replace != Some(true) => {
                            resolutions[index] = Resolution::unknown(&name)
                        }
                        _ => {}
                    }
                    self.defined.insert(name, resolutions[index].clone());
                }
                Statement::Drop { names, .. } => {
                    for name in names.iter().map(|name| name.to_lowercase()) {
                        if let Some((first, whole)) = created.remove(&name) {
                            resolutions[first].add(&whole);
                            link_lifetime(&name, &statements[first..=index], &mut resolutions[first..]);
                        }
                        self.defined.remove(&name);
                        dropped.insert(name, index);
                    }
                }
                _ => {}
            }
        }
        Ok(resolutions)
    }

    /// Resolves a stored statement. One that can no longer be read resolves to nothing.
    pub fn stored(&mut self, definition: &StoredStatement) -> Result<Resolution> {
        let mut resolution = Resolution::default();
        if let Ok((script, statements)) = Script::parse("", &definition.sql) {
            for located in &statements {
                resolution.add(&self.resolve(&script, located)?);
            }
        }
        Ok(resolution)
    }

    fn resolve(&mut self, script: &Script, located: &Located) -> Result<Resolution> {
        let statement = &located.statement;
        let mut resolution = Resolution::default();
        for table in statement.tables() {
            resolution.add(&match table {
                TableName::Named(name) => self.named(&name)?,
                TableName::Path(path) => self.outside(format!("'{path}'"), 0, &[("path".into(), path)]),
            });
        }
        match (statement, statement.options()) {
            (Statement::Create { name, .. }, Some(options)) => {
                resolution.add(&self.outside(name.to_lowercase(), script.fingerprint(located), options))
            }
            (Statement::Create { name, what, .. }, None) => {
                let is_view = matches!(**what, Creation::View(..) | Creation::MaterializedView(..));
                let referent =
                    is_view.then(|| Referent { is_view, words: script.fingerprint(located), place: 0, values: 0 });
                resolution.names.insert(name.to_lowercase(), referent);
            }
            // The file of a `COPY` has no name.
            (_, Some(options)) => resolution.add(&self.outside(String::new(), 0, options)),
            _ => {}
        }
        Ok(resolution)
    }

    fn named(&mut self, name: &str) -> Result<Resolution> {
        if let Some(known) = self.defined.get(name).or(self.stored.get(name)) {
            return Ok(known.clone());
        }
        let mut resolution = Resolution::unknown(name);
        // Storing the name first ends the search if definitions name each other.
        self.stored.insert(name.into(), resolution.clone());
        let record = self.state.store.get::<EntryRecord>(&EntryRecord::key(name))?;
        if let Some(record) = record.filter(|record| !record.has_rows && !(self.is_scripts)(&record.definition)) {
            resolution.add(&self.stored(&record.definition)?);
            self.stored.insert(name.into(), resolution.clone());
        }
        Ok(resolution)
    }

    /// Resolves an external table. One with a variable that is not set has no referent, and fails only if it is used.
    fn outside(&self, name: String, words: u64, options: &[(String, String)]) -> Resolution {
        let mut place = vec![];
        let mut values = vec![];
        let mut directory = None;
        for (option, written) in BTreeMap::from_iter(options.iter().map(|(name, value)| (name.to_lowercase(), value))) {
            let Ok(value) = with_environment(written) else {
                return Resolution::unknown(&name);
            };
            if option == "path" && !(value == "-" || value.starts_with('/') || value.contains("://")) {
                directory = Some(self.directory.clone());
            }
            let public = public_part(&option, &value);
            if PLACE_OPTIONS.contains(&option.as_str()) {
                place.extend([option, public]);
            } else if !public.is_empty()
                && (value != *written || SELECTING_OPTIONS.iter().any(|start| option.starts_with(start)))
            {
                values.extend([option, public]);
            }
        }
        let referent = Referent { is_view: false, words, place: hash(place), values: hash(values) };
        Resolution { names: [(name, Some(referent))].into(), directory }
    }
}
