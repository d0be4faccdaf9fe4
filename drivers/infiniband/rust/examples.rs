// SPDX-License-Identifier: GPL-2.0

//! A KUnit suite that compiles and runs the examples in the `rdma` crate's documentation.
//!
//! The kernel runs doctests only for the `kernel` crate, so Kbuild collects these examples with
//! `extract-examples`. This file is a crate of its own, so that an example sees no more of the
//! `rdma` crate than a driver does.

use kernel::prelude::*;

/// The prefix of the lines that an example prints.
const __LOG_PREFIX: &[u8] = b"rdma_examples\0";

#[allow(dead_code, reason = "an example may only declare what it shows")]
mod generated {
    use kernel::prelude::*;

    include!(env!("RDMA_EXAMPLES"));
}

#[kunit_tests(rdma_examples)]
mod tests {
    use super::*;

    #[test]
    fn compile_and_hold() {
        // Each example is a function, which runs its own assertions and returns a `Result`.
        for example in generated::EXAMPLES {
            assert_eq!(example(), Ok(()));
        }
    }
}
