// SPDX-License-Identifier: GPL-2.0

//! Makes a queue pair: for a process, for a kernel client, or as an XRC target.

use super::Parts;
use crate::{
    hw::{
        bars::DOORBELL_SIZE,
        handle::{Create, Handle},
        hardware::{ObjectId, ParentIds},
    },
    roce::{
        context::doorbell_of,
        data::KernelQp,
        events::{Owner, Watch},
        queue::Backing,
        srq::{self, Srq},
        Roce,
    },
    verbs::qp_handle::{QpHandle, ToError}, //
};
use ferry_abi::{
    admin::{self, AqEntry, DeallocPd, DeallocUar, DestroyCq, DestroyQp, QpState},
    roce::{
        admin::*,
        queue::RingLayout,
        user::CreateQpCmd,
        GSI_QPN,
        MULTICAST_QPN, //
    },
};
use kernel::prelude::*;
use rdma::{
    qp::{Cap, Init, Ref, Type},
    User, //
};

impl Create for CreateQp {
    type Destroy = DestroyQp;

    fn destroy_command(&self, number: &QpNumber) -> DestroyQp {
        DestroyQp {
            qp_handle: admin::QpHandle(number.0),
        }
    }

    fn parents(&self) -> ParentIds {
        if self.qp_type == QpType::XrcTarget as u8 {
            return ObjectId::list([ObjectId::of(&DeallocXrcd { xrcd: self.xrcd })]);
        }
        ObjectId::list([
            ObjectId::of(&DeallocPd { pd: self.pd }),
            ObjectId::of(&DeallocUar { uar: self.uar }),
            ObjectId::of(&DestroyCq {
                cq_idx: self.send_cq,
            }),
            ObjectId::of(&DestroyCq {
                cq_idx: self.recv_cq,
            }),
            // No SRQ has the number 0, which stands for none.
            ObjectId::of(&DestroySrq { srqn: self.srqn }),
        ])
    }
}

fn to_error(qp: &DestroyQp) -> AqEntry {
    let command = ModifyQp {
        qp_num: QpNumber(qp.qp_handle.0),
        attr: QpAttr {
            attr_mask: QpAttr::STATE,
            qp_state: QpState::Error as u8,
            ..Default::default()
        },
    };
    AqEntry::new(&command, 0)
}

/// Runs `command`, and has the new QP's events go to `reference`.
fn run<'a>(
    roce: &Roce<'a>,
    command: CreateQp,
    backing: Backing,
    reference: Ref,
) -> Result<(Watch, Handle<'a, DestroyQp, Backing>)> {
    let hardware = &roce.hardware;
    let bytes = command.sq.queue_size() + command.rq.queue_size();
    let (handle, number) =
        backing.lend(hardware, bytes, |memory| CreateQp { memory, ..command }, Ok)?;
    let possible = match command.qp_type == QpType::Gsi as u8 {
        true => number.0 == GSI_QPN,
        false => (GSI_QPN + 1..MULTICAST_QPN).contains(&number.0),
    };
    if !possible {
        return Err(handle.reject_number("QP number"));
    }
    Ok((
        roce.specific
            .events
            .watch(&handle, number.0, Owner::Qp(reference))?,
        handle,
    ))
}

fn send_shape(roce: &Roce<'_>, wanted: &Cap) -> Result<RingLayout> {
    let limits = &roce.features.queues;
    let allowed = |shape: &RingLayout| {
        shape.depth <= limits.max_sq_depth
            && wanted.max_send_sge <= shape.max_send_sge().min(limits.max_wr_send_sges.into())
            && wanted.max_inline_data <= shape.max_inline_data().min(limits.inline_buf_size)
    };
    RingLayout::for_send_queue(
        wanted.max_send_wr,
        wanted.max_send_sge,
        wanted.max_inline_data,
    )
    .filter(allowed)
    .ok_or(EINVAL)
}

pub(in crate::roce) fn create<'a>(
    roce: &Roce<'a>,
    srq: Option<&Srq<'a>>,
    init: &mut Init<'_, Roce<'a>>,
    user: Option<&mut User<'_, Roce<'a>>>,
) -> Result<Parts<'a>> {
    let transport = match (init.qp_type, &user) {
        (Type::Rc, _) => QpType::Rc,
        (Type::Uc, _) => QpType::Uc,
        (Type::Ud, _) => QpType::Ud,
        (Type::Gsi, None) => QpType::Gsi,
        (Type::XrcIni, Some(_)) => QpType::XrcInitiator,
        _ => return Err(EOPNOTSUPP),
    };
    let send = send_shape(roce, &init.cap)?;
    let recv = match srq.is_some() || transport == QpType::XrcInitiator {
        true => RingLayout::default(),
        false => srq::shape_for(roce, init.cap.max_recv_wr, init.cap.max_recv_sge)?,
    };
    let mut command = CreateQp {
        sq: send,
        rq: recv,
        srqn: srq.map(Srq::number).transpose()?.unwrap_or_default(),
        send_cq: init.send_cq.id()?,
        recv_cq: init.recv_cq.id()?,
        pd: init.pd.id()?,
        qp_type: transport as u8,
        ..Default::default()
    };
    let (bytes, mut kernel) = (send.queue_size() + recv.queue_size(), None);
    let backing = if let Some(user) = user {
        let request: CreateQpCmd = user.udata().request(size_of::<CreateQpCmd>())?;
        (command.send_cookie, command.recv_cookie) = (request.send_cookie, request.recv_cookie);
        command.uar = user.context().uar.id();
        Backing::of_user(user.udata(), request.memory, bytes)?
    } else {
        let cqs = init
            .send_cq
            .kernel()
            .zip(init.recv_cq.kernel())
            .ok_or(EINVAL)?;
        let shared = srq.map(|srq| srq.kernel().ok_or(EINVAL)).transpose()?;
        let (pages, (lease, uar)) = (
            Backing::allocate(&roce.hardware, bytes)?,
            roce.kernel_uar()?,
        );
        command.uar = uar;
        let doorbell = roce.doorbells.map(doorbell_of(uar), DOORBELL_SIZE)?;
        let qp = KernelQp::new(&mut command, &pages, cqs, shared, doorbell, init)?;
        kernel = Some(KBox::new((qp, lease), GFP_KERNEL)?);
        Backing::Kernel(pages)
    };
    let (watch, handle) = run(roce, command, backing, init.qp_ref.clone())?;
    init.qp_num = handle.destroy.qp_handle.0;
    if let Some(kernel) = &mut kernel {
        kernel.0.set_number(init.qp_num);
    }
    init.cap = Cap {
        max_send_wr: send.depth,
        max_recv_wr: recv.depth,
        max_send_sge: send.max_send_sge(),
        max_recv_sge: recv.max_recv_sge(),
        max_inline_data: send.max_inline_data(),
    };
    Ok(Parts {
        watch,
        handle: QpHandle::new(handle, kernel.is_some().then_some(to_error as ToError)),
        kernel,
        kind: init.qp_type,
        capacity: init.cap,
        signal_all: init.sq_sig_type == rdma::qp::SigType::AllWr,
    })
}

pub(in crate::roce) fn create_target<'a>(
    roce: &Roce<'a>,
    xrcd: XrcdId,
    reference: Ref,
    number: &mut u32,
) -> Result<Parts<'a>> {
    let command = CreateQp {
        xrcd,
        qp_type: QpType::XrcTarget as u8,
        ..Default::default()
    };
    let (watch, handle) = run(roce, command, Backing::None, reference)?;
    *number = handle.destroy.qp_handle.0;
    Ok(Parts {
        watch,
        handle: QpHandle::new(handle, None),
        kernel: None,
        kind: Type::XrcTgt,
        capacity: Cap::default(),
        signal_all: false,
    })
}
