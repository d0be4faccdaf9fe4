# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""check_icrc.py PCAP: prints for each RoCE packet whether its ICRC is right."""
import sys

from scapy.all import raw, rdpcap
from scapy.contrib.roce import BTH

ICRC_LENGTH = 4

for packet in rdpcap(sys.argv[1]):
    if BTH in packet:
        print(packet[BTH].compute_icrc(None) == raw(packet)[-ICRC_LENGTH:])
