// SPDX-License-Identifier: GPL-2.0

//! Safe code that could break the kernel, and that the `rdma` crate's types must therefore reject.
//!
//! `tools/tests/src/hostile.rs` compiles this file. The compiler must give exactly one error for
//! each line that has an `error:` comment, and the error must contain the text of that comment.

#![deny(unsafe_code)]
#![allow(dead_code)]

use kernel::prelude::*;
use rdma::{
    Builder, Mappable, Operations, Registration, User,
    support::{BarWindow, Caching},
};

/// A driver that borrows something.
///
/// If a value for `Driver<'long>` could be coerced to one for `Driver<'short>`, the driver could
/// store a short-lived reference in a long-lived object. The next three functions try that.
struct Driver<'a>(&'a u8);

fn user_of_another_driver<'a, 'long: 'short, 'short: 'a>(
    user: &'a User<'a, Driver<'long>>,
) -> &'a User<'a, Driver<'short>>
where
    for<'any> Driver<'any>: Operations,
{
    user // error: it is returning data with lifetime `'short`
}

fn builder_of_another_driver<'a, 'long: 'short, 'short>(
    builder: Builder<'a, Driver<'long>>,
) -> Builder<'a, Driver<'short>>
where
    for<'any> Driver<'any>: Operations,
{
    builder // error: it is returning data with lifetime `'short`
}

fn registration_of_another_driver<'a, 'long: 'short, 'short>(
    registration: Registration<'a, Driver<'long>>,
) -> Registration<'a, Driver<'short>>
where
    for<'any> Driver<'any>: Operations,
{
    registration // error: it is returning data with lifetime `'short`
}

/// Stands for any place that outlives the device's binding, after which its BARs can move.
fn keep_for_ever(_: impl Sized + 'static) {}

fn bar_pages_after_unbind(window: &BarWindow<'_>, caching: Caching) -> Result {
    let pages = window.pages(0, 1, caching)?; // error: `window` escapes the function body
    keep_for_ever(pages);
    Ok(())
}

fn mappable_after_unbind(window: &BarWindow<'_>, caching: Caching) -> Result {
    let pages = window.pages(0, 1, caching)?; // error: `window` escapes the function body
    keep_for_ever(Mappable::from(pages));
    Ok(())
}
