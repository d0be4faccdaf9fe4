// SPDX-License-Identifier: GPL-2.0

//! The examples of the `rdma` crate's documentation, as a driver would have them.

use super::*;

#[allow(
    dead_code,
    unsafe_code,
    reason = "an example may only declare what it shows"
)]
mod generated {
    use kernel::prelude::*;

    include!(env!("RDMA_EXAMPLES"));
}

#[kunit_tests(rdma_examples)]
mod documentation {
    use super::*;

    #[test]
    fn compile_and_hold() {
        for example in generated::EXAMPLES {
            assert_eq!(example(), Ok(()));
        }
    }
}
