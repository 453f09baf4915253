//! Latecomer from outside: its binary and its public API.
//!
//! The tests that are ignored by default start servers on loopback, which `.ci/run` installs.

mod buckets;
mod cases;
#[cfg(feature = "cluster")]
mod cluster;
mod commands;
mod crashes;
mod delta;
mod faults;
mod files;
mod histories;
mod large;
mod monitoring;
mod postgres;
mod scanners;
mod spellings;
mod store;
mod support;
mod values;
