"""CPU kernels that torch lacks, compiled for this machine by LLVM when they are first used."""
