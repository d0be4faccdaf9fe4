// SPDX-License-Identifier: GPL-2.0

//! Creates a QP on the RoCE device: for a process, for a kernel client, or as an XRC target.
//!
//! A QP's send queue and receive queue lie one after the other in one piece of system RAM. A
//! process allocates that memory itself, and the driver pins it.
//!
//! A *cookie* is a number that software gives to a work queue, and that the device repeats in each
//! of that queue's CQEs. A user access region (UAR) is the pages of doorbells that belong to one
//! process, or to all kernel clients.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    KernelPart,
    QpParts, //
};
use crate::{
    hw::{
        bars::DOORBELL_SIZE,
        handle::{
            Create,
            Handle, //
        },
        hardware::{
            ObjectId,
            ParentIds, //
        }, //
    },
    roce::{
        context::doorbell_offset,
        data::KernelQp,
        events::{
            EventRoute,
            Listener, //
        },
        queue::{
            Backing,
            KernelPages, //
        },
        srq::{
            recv_queue_layout,
            Srq, //
        },
        Roce, //
    },
    verbs::qp_handle::QpHandle, //
};
use ferry_abi::{
    admin::{
        self,
        AqEntry,
        DeallocPd,
        DeallocUar,
        DestroyCq,
        DestroyQp,
        QpState, //
    },
    roce::{
        admin::{
            CreateQp,
            DeallocXrcd,
            DestroySrq,
            ModifyQp,
            QpAttr,
            QpNumber,
            QpType, //
        },
        queue::RingLayout,
        user::CreateQpCmd,
        GSI_QPN,
        MULTICAST_QPN, //
    }, //
};
use kernel::prelude::*;
use rdma::{
    qp::{
        Cap,
        Init,
        Ref,
        SigType,
        Type, //
    },
    User, //
};

impl Create for CreateQp {
    type Destroy = DestroyQp;

    fn destroy_command(&self, qp_num: &QpNumber) -> DestroyQp {
        DestroyQp {
            qp_handle: admin::QpHandle(qp_num.0),
        }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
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
            // Without an SRQ, `srqn` is 0. No SRQ has that number, so the entry holds nothing back.
            ObjectId::of(&DestroySrq { srqn: self.srqn }),
        ])
    }
}

/// Returns the command that moves a QP to the error state. `destroy` only supplies the QP's number.
fn to_error_command(destroy: &DestroyQp) -> AqEntry {
    let command = ModifyQp {
        qp_num: QpNumber(destroy.qp_handle.0),
        attr: QpAttr {
            attr_mask: QpAttr::STATE,
            qp_state: QpState::Error as u8,
            ..Default::default()
        },
    };
    AqEntry::new(&command, AqEntry::NO_FLAGS)
}

/// Returns the size in bytes of both queues of the QP that `command` creates.
fn queues_size(command: &CreateQp) -> usize {
    command.sq.queue_size() + command.rq.queue_size()
}

/// Runs `command` with the queues in `backing`, and routes the new QP's events to `qp_ref`.
fn create_in_device<'a>(
    roce: &Roce<'a>,
    command: CreateQp,
    backing: Backing,
    qp_ref: Ref,
) -> Result<(EventRoute, Handle<'a, DestroyQp, Backing>)> {
    // `Ok` as the last argument of `create_object` makes the handle own the queues' memory (the
    // backing) as it is, with no wrapper.
    let (handle, QpNumber(qp_num)) = backing.create_object(
        &roce.hardware,
        queues_size(&command),
        |memory| CreateQp { memory, ..command },
        Ok,
    )?;
    let is_valid_number = if command.qp_type == QpType::Gsi as u8 {
        qp_num == GSI_QPN
    } else {
        qp_num > GSI_QPN && qp_num < MULTICAST_QPN
    };
    if !is_valid_number {
        return Err(handle.reject_number("QP number"));
    }
    let events = &roce.specific.events;
    let event_route = events.route(&handle, qp_num, Listener::Qp(qp_ref))?;
    Ok((event_route, handle))
}

/// Returns the layout of a send queue with at least the sizes in `cap`, if the device allows it.
fn send_queue_layout(roce: &Roce<'_>, cap: &Cap) -> Result<RingLayout> {
    let limits = &roce.features.queues;
    let layout = RingLayout::for_send_queue(cap.max_send_wr, cap.max_send_sge, cap.max_inline_data)
        .ok_or(EINVAL)?;
    let max_send_sge = layout.max_send_sge().min(limits.max_wr_send_sges.into());
    let max_inline_data = layout.max_inline_data().min(limits.inline_buf_size);
    if layout.depth > limits.max_sq_depth
        || cap.max_send_sge > max_send_sge
        || cap.max_inline_data > max_inline_data
    {
        return Err(EINVAL);
    }
    Ok(layout)
}

/// Pins the queues of a process's QP, and puts their cookies and the UAR in `command`.
fn pin_user_queues(command: &mut CreateQp, user: &mut User<'_, Roce<'_>>) -> Result<Backing> {
    let request: CreateQpCmd = user.udata().request(size_of::<CreateQpCmd>())?;
    command.send_cookie = request.send_cookie;
    command.recv_cookie = request.recv_cookie;
    command.uar = user.context().uar.id();
    Backing::pin_user(user.udata(), request.memory, queues_size(command))
}

/// Allocates the queues of a kernel client's QP, and puts their cookies and the UAR in `command`.
fn allocate_kernel_queues<'a>(
    roce: &Roce<'a>,
    command: &mut CreateQp,
    srq: Option<&Srq<'a>>,
    init: &Init<'_, Roce<'a>>,
) -> Result<(Backing, KBox<KernelPart<'a>>)> {
    let send_cq = init.send_cq.kernel().ok_or(EINVAL)?;
    let recv_cq = init.recv_cq.kernel().ok_or(EINVAL)?;
    let srq = match srq {
        Some(srq) => Some(srq.kernel().ok_or(EINVAL)?),
        None => None,
    };
    let pages = KernelPages::new(&roce.hardware, queues_size(command))?;
    let (uar_ref, uar) = roce.kernel_uar()?;
    command.uar = uar;
    let doorbell = roce.doorbells.map(doorbell_offset(uar), DOORBELL_SIZE)?;
    let qp = KernelQp::new(command, &pages, send_cq, recv_cq, srq, doorbell, init)?;
    let kernel = KBox::new(KernelPart { qp, _uar: uar_ref }, GFP_KERNEL)?;
    Ok((Backing::Kernel(pages), kernel))
}

/// Creates a QP for `user` or, if that is `None`, for a kernel client.
///
/// This stores the QP's number and its actual sizes in `init`.
pub(in crate::roce) fn create<'a>(
    roce: &Roce<'a>,
    srq: Option<&Srq<'a>>,
    init: &mut Init<'_, Roce<'a>>,
    user: Option<&mut User<'_, Roce<'a>>>,
) -> Result<QpParts<'a>> {
    let qp_type = match init.qp_type {
        Type::Rc => QpType::Rc,
        Type::Uc => QpType::Uc,
        Type::Ud => QpType::Ud,
        Type::Gsi if user.is_none() => QpType::Gsi,
        Type::XrcIni if user.is_some() => QpType::XrcInitiator,
        _ => return Err(EOPNOTSUPP),
    };
    let sq = send_queue_layout(roce, &init.cap)?;
    let has_recv_queue = srq.is_none() && qp_type != QpType::XrcInitiator;
    let rq = if has_recv_queue {
        recv_queue_layout(roce, init.cap.max_recv_wr, init.cap.max_recv_sge)?
    } else {
        RingLayout::default()
    };
    let mut command = CreateQp {
        sq,
        rq,
        srqn: match srq {
            Some(srq) => srq.srqn()?,
            None => Default::default(),
        },
        send_cq: init.send_cq.id()?,
        recv_cq: init.recv_cq.id()?,
        pd: init.pd.id()?,
        qp_type: qp_type as u8,
        ..Default::default()
    };
    let (backing, mut kernel) = match user {
        Some(user) => (pin_user_queues(&mut command, user)?, None),
        None => {
            let (backing, kernel) = allocate_kernel_queues(roce, &mut command, srq, init)?;
            (backing, Some(kernel))
        }
    };
    let (event_route, handle) = create_in_device(roce, command, backing, init.qp_ref.clone())?;

    // The handle keeps the QP's number inside the command that will destroy the QP.
    init.qp_num = handle.destroy.qp_handle.0;
    init.cap = Cap {
        max_send_wr: sq.depth,
        max_recv_wr: rq.depth,
        max_send_sge: sq.max_send_sge(),
        max_recv_sge: rq.max_recv_sge(),
        max_inline_data: sq.max_inline_data(),
    };
    let handle = match &mut kernel {
        Some(kernel) => {
            kernel.qp.qp_num = init.qp_num;
            QpHandle::for_kernel(handle, to_error_command)
        }
        None => QpHandle::for_user(handle),
    };
    Ok(QpParts {
        event_route,
        handle,
        kernel,
        qp_type: init.qp_type,
        cap: init.cap,
        sq_sig_type: init.sq_sig_type,
    })
}

/// Creates an XRC target QP in `xrcd`, and stores its number in `qp_num`. It has no queues.
pub(in crate::roce) fn create_xrc_target<'a>(
    roce: &Roce<'a>,
    xrcd: &Handle<'a, DeallocXrcd>,
    qp_ref: Ref,
    qp_num: &mut u32,
) -> Result<QpParts<'a>> {
    let command = CreateQp {
        xrcd: xrcd.live()?.xrcd,
        qp_type: QpType::XrcTarget as u8,
        ..Default::default()
    };
    let (event_route, handle) = create_in_device(roce, command, Backing::None, qp_ref)?;
    *qp_num = handle.destroy.qp_handle.0;
    Ok(QpParts {
        event_route,
        handle: QpHandle::for_user(handle),
        kernel: None,
        qp_type: Type::XrcTgt,
        cap: Cap::default(),
        sq_sig_type: SigType::ReqWr,
    })
}
