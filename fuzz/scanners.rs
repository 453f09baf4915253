//! Feeds the JSON and CSV scanners arbitrary text: `cargo fuzz run --sanitizer none scanners`.

#![no_main]

#[path = "../tests/it/scanners/agreement.rs"]
mod agreement;

libfuzzer_sys::fuzz_target!(|text: &str| {
    agreement::check_json(text);
    agreement::check_csv(text);
});
