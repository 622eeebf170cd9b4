//! A profile in the files that AWS's tools share, `~/.aws/config` and `~/.aws/credentials`.

use std::collections::HashMap;
use std::io::ErrorKind;
use std::path::PathBuf;

use tailrace_common::{Error, Result};

/// Returns an environment variable. An empty one counts as not set.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// A section's settings by name. A setting that is indented under another is named like `s3.endpoint_url`.
type Section = HashMap<String, String>;

/// Parses the file whose path is in an environment variable, or else the file `name` in `~/.aws`.
fn read_sections(variable_name: &str, name: &str) -> Result<HashMap<String, Section>> {
    let written = PathBuf::from(variable(variable_name).unwrap_or(format!("~/.aws/{name}")));
    let path =
        written.strip_prefix("~").ok().and_then(|rest| Some(std::env::home_dir()?.join(rest))).unwrap_or(written);
    let text = match std::fs::read_to_string(&path) {
        // A service's user often has a home that it may not enter.
        Err(error)
            if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory | ErrorKind::PermissionDenied) =>
        {
            String::new()
        }
        text => text.map_err(|error| Error::io(format!("read {}", path.display()), error))?,
    };
    let mut sections = HashMap::<String, Section>::new();
    let mut section = String::new();
    // The name and the indent of the setting under which others are nested.
    let mut above = None;
    for line in text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        let indent = line.len() - line.trim_start().len();
        if let Some((title, _)) = line.trim().strip_prefix('[').and_then(|rest| rest.split_once(']')) {
            (section, above) = (Vec::from_iter(title.split_whitespace()).join(" "), None);
            sections.entry(section.clone()).or_default();
        } else if let Some((name, value)) = line.split_once('=') {
            let uncommented =
                [" #", " ;", "\t#", "\t;"].iter().fold(value, |value, mark| value.split(mark).next().unwrap_or(value));
            let (name, value) = (name.trim().to_lowercase(), uncommented.trim());
            above = above.filter(|(_, above_indent)| indent > *above_indent);
            match &above {
                None if value.is_empty() => above = Some((name, indent)),
                _ => {
                    let name = above.as_ref().map_or(name.clone(), |(parent, _)| format!("{parent}.{name}"));
                    sections.entry(section.clone()).or_default().insert(name, value.into());
                }
            }
        }
    }
    Ok(sections)
}

#[derive(Default)]
pub struct Profile {
    pub name: String,
    settings: Section,
    /// Whether `AWS_PROFILE` names this profile although neither file has it.
    pub is_missing: bool,
}

impl Profile {
    /// Loads the profile that `AWS_PROFILE` names, or else the default one, which need not exist.
    pub fn load() -> Result<Profile> {
        let asked = variable("AWS_PROFILE").or_else(|| variable("AWS_DEFAULT_PROFILE"));
        let name = asked.clone().unwrap_or("default".into());
        let mut config = read_sections("AWS_CONFIG_FILE", "config")?;
        let found = [
            config.remove("default").filter(|_| name == "default"),
            config.remove(&format!("profile {name}")),
            read_sections("AWS_SHARED_CREDENTIALS_FILE", "credentials")?.remove(&name),
        ];
        let is_missing = asked.is_some() && found.iter().all(Option::is_none);
        let mut settings: Section = found.into_iter().flatten().flatten().collect();
        let services = settings.get("services").and_then(|services| config.remove(&format!("services {services}")));
        settings
            .extend(services.and_then(|mut all| all.remove("s3.endpoint_url")).map(|url| ("endpoint_url".into(), url)));
        Ok(Profile { name, settings, is_missing })
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.settings.get(name).map(String::as_str)
    }
}
