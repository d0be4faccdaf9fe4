// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! An admin command while a device executes it: the decoding of the command, and its reply.

use super::host::Host;
use crate::{
    error::AdminError,
    trace::{NicName, Trace},
};
use ferry_abi::admin::{AcqEntry, AqEntry, Command, FeatureHeader, FeatureId};
use std::time::Duration;
use zerocopy::{FromBytes, IntoBytes};

/// A command that has been fetched from the admin queue, and the completion that will answer it.
pub(crate) struct AdminCommand<'a> {
    submission: &'a AqEntry,
    pub(super) completion: AcqEntry,
    /// How many bytes of the completion's payload the reply fills.
    pub(super) reply_size: usize,
    // Copies of the fields of `Host` that `trace!` needs for the log of `--trace`, since the
    // handler of the command borrows the NIC.
    trace: Option<Trace>,
    now: Duration,
    name: NicName,
}

impl<'a> AdminCommand<'a> {
    pub(super) fn new(submission: &'a AqEntry, host: &Host) -> Self {
        Self {
            submission,
            completion: AcqEntry {
                command_id: submission.command_id,
                ..Default::default()
            },
            reply_size: 0,
            trace: host.trace.clone(),
            now: host.now,
            name: host.name,
        }
    }

    /// Decodes the command as a `C`, passes it to `handler`, and puts the handler's reply into the
    /// completion.
    pub(crate) fn handle<C: Command>(
        &mut self,
        handler: impl FnOnce(&C) -> Result<C::Reply, AdminError>,
    ) -> Result<(), AdminError> {
        let command: C = self
            .submission
            .command()
            .map_err(|_| AdminError::ReservedBitSet)?;
        trace!(self, "admin {command:?}");
        let reply = handler(&command)?;
        self.reply_size = size_of::<C::Reply>();
        if self.reply_size > 0 {
            trace!(self, "admin {:?} gives {reply:?}", C::OPCODE);
        }
        let payload = self.completion.payload.as_mut_bytes();
        payload[..self.reply_size].copy_from_slice(reply.as_bytes());
        Ok(())
    }

    /// Returns the flags in the command's header, which tell the form of its page list.
    pub(crate) fn flags(&self) -> u8 {
        self.submission.flags
    }

    /// Returns the feature that a `GetFeature` or `SetFeature` command names.
    pub(crate) fn feature(&self) -> Option<FeatureId> {
        let (header, _) = FeatureHeader::read_from_prefix(&self.submission.payload).ok()?;
        FeatureId::from_raw(header.feature_id)
    }
}
