//! The `tailrace` command.

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    tailrace_cli::main(std::env::args_os().collect()).into()
}
