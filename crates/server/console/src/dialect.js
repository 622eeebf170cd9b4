// The words of Tailrace's SQL, for highlighting and completion.

import { SQLDialect } from "@codemirror/lang-sql";

const words = (text) => text.trim().split(/\s+/);

const KEYWORDS = words(`
  add all alter analyze and any as asc asof begin between by cascade case cast column commit conflict copy
  count_window create cross cumulate current default delete desc describe distinct do drop else emit end except
  execute exists explain extract fill filter following for from full group having hop if ilike in index indexes inner
  insert intersect interval into is job join key lateral left like limit materialized not nothing nulls of offset on
  or order outer over partition preceding primary qualify queries range recursive replace right rollback row rows
  select session set show statement stop stream subscribe system_time table tables then to truncate try_cast tumble
  unbounded union unnest update using values view views watermark when where window with within`);

const TYPES = words(`
  array bigint boolean bytes date decimal double float int smallint text timestamp timestamptz tinyint varchar`);

export const FUNCTIONS = words(`
  abs any_value approx_count_distinct approx_percentile arg_max arg_min array_agg avg bool_and bool_or cardinality
  ceil coalesce corr count count_if date_trunc dense_rank epoch epoch_ms first_value floor json_exists json_query
  json_value lag last_value lead length lower max median min mode now nullif percentile_cont percentile_disc proctime
  rank regexp_extract regexp_replace round row_number split stddev strftime string_agg strptime substr sum
  timestampadd timestampdiff to_timestamp typeof upper variance`);

export const WINDOW_COLUMNS = ["window_start", "window_end", "window_time"];

export const dialect = SQLDialect.define({
  keywords: KEYWORDS.join(" "),
  types: TYPES.join(" "),
  identifierQuotes: '"`',
  operatorChars: "*+-%<>!=&|~^/",
  specialVar: "",
});

export const quote = (name) => `"${name.replaceAll('"', '""')}"`;

export function quoteIfNeeded(name) {
  return /^[a-z_]\w*$/i.test(name) && !KEYWORDS.includes(name.toLowerCase()) ? name : quote(name);
}
