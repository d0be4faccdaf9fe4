# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
#
# Runs in a guest for hostile.sh, and registers an MR. No libibverbs provider knows the hostile
# driver's device, so this script writes the commands of <rdma/ib_user_verbs.h> itself.
use constant { GET_CONTEXT => 0, ALLOC_PD => 3, REG_MR => 9 };
use constant { O_RDWR => 2, ACCESS_LOCAL_WRITE => 1, MR_LENGTH => 64 };

# REG_MR has the longest response: three 32-bit words.
my $response = "\0" x 12;
my $memory = "\0" x MR_LENGTH;
sysopen(my $uverbs, (glob "/dev/infiniband/uverbs*")[0], O_RDWR) or die "open: $!";

sub command {
    my ($opcode, $response_words, $arguments) = @_;
    # The header and the response's address take four 32-bit words.
    my $words = 4 + length($arguments) / 4;
    my $header = pack("LSSP", $opcode, $words, $response_words, $response);
    syswrite($uverbs, $header . $arguments) or die "command $opcode: $!";
}

# The second argument of command() is the length of the response, in 32-bit words.
command(GET_CONTEXT, 2, "");
command(ALLOC_PD, 1, "");
my $pd_handle = unpack("L", $response);
# The fields are start, length, hca_va, pd_handle and access_flags.
command(REG_MR, 3, pack("PQPLL", $memory, MR_LENGTH, $memory, $pd_handle, ACCESS_LOCAL_WRITE));
