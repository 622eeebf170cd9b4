//! Keeps views up to date over shared arrangements.
