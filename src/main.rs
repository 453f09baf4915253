//! The `latecomer` command: a thin layer of arguments and printing over the library.

mod cli;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    let status = cli::main();
    let _ = std::io::Write::flush(&mut std::io::stdout());
    // An ordinary exit has the allocator hand its memory back a piece at a time, which the system does at once.
    signal_hook::low_level::exit(status)
}
