/* SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause */
/*
 * Constants and checks that the tests of the emulated AWS EFA share.
 * Documentation/reference/efa-device.rst describes that device, and the cause of each vendor_err.
 */
#ifndef EFA_H
#define EFA_H

#include "endpoint.h"

enum {
	/* The port's max_msg_sz: a send must fit in one packet. */
	EFA_MAX_SEND_LENGTH = 8928
};

/* The values of a WC's vendor_err. A test named err_N_* causes the value N. */
enum efa_vendor_err {
	EFA_OK = 0,
	EFA_ERR_FLUSHED = 1,
	EFA_ERR_MALFORMED_WQE = 2,
	EFA_ERR_UNSUPPORTED_OPCODE = 3,
	EFA_ERR_BAD_AH = 4,
	EFA_ERR_BAD_LKEY = 5,
	EFA_ERR_BAD_LENGTH = 6,
	EFA_ERR_BAD_RKEY = 7,
	EFA_ERR_PEER_WAS_RESET = 8,
	EFA_ERR_BAD_DEST_QP = 9,
	EFA_ERR_RNR = 10,
	EFA_ERR_PEER_RECV_TOO_SHORT = 11,
	EFA_ERR_PEER_RECV_FAULTY = 12,
	EFA_ERR_PEER_STOPPED_ANSWERING = 13,
	EFA_ERR_PEER_HAS_NO_AH = 14,
	EFA_ERR_PEER_NEVER_ANSWERED = 15,
	EFA_ERR_FEATURE_MISMATCH = 18,
};

/* Waits for the endpoint's next WC, which must have the given status and vendor_err. */
#define EXPECT_EFA_WC(ep, expected_status, expected_vendor_err) \
	do {                                                    \
		struct ibv_wc wc_ = wait_for_wc(ep);            \
		EQUAL(wc_.vendor_err, expected_vendor_err);     \
		EQUAL(wc_.status, expected_status);             \
	} while (0)

/*
 * Posts a send WR, given by an opcode and other fields of struct wr_params (endpoint.h), which must
 * complete with the given vendor_err.
 */
#define EXPECT_VENDOR_ERR(ep, expected_vendor_err, ...)      \
	do {                                                 \
		struct ibv_wc wc_ = RUN_WR(ep, __VA_ARGS__); \
		EQUAL(wc_.vendor_err, expected_vendor_err);  \
	} while (0)

#endif
