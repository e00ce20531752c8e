//! Holds the parsers that the programs run to other people's, on any bytes.

pub mod dns;
pub mod server_name;
