//! Feeds materialized views from inputs that never end.

mod feed;
mod ingestion;
mod thread;
mod view;

pub use self::ingestion::{Maintenance, ViewHistory, ViewIngestion};
pub use self::view::MaintainedView;
