pub mod backup;
pub mod cancel;
pub mod cost;
pub mod dev;
pub mod doctor;
pub mod events;
pub mod explain;
pub mod generate;
pub mod init;
pub mod journal;
pub mod listen;
pub mod logs;
pub mod pause;
pub mod prune;
pub mod reply;
pub mod restore;
pub mod resume;
pub mod retry;
pub mod run;
pub mod schema;
pub mod send;
pub mod status;
pub mod tickets;
pub mod validate;

/// How many of the latest rows a listing shows to a person.
const LISTED_MAX: u32 = 50;
