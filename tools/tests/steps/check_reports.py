# SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause
"""Checks the two reports of the test scripting/client_and_server.

They are a.json and a.XML in the working directory. Python's parsers share
no code with the writers of the reports.
"""
import json
from xml.etree import ElementTree

# The ping-pong sends ten messages of 4096 bytes.
SENT_BYTES = 10 * 4096


def check_json(report):
    assert report["version"] == 1
    # The client exits with 3, and the test has passed --seed 9.
    assert report["status"] == 3
    assert report["seed"] == 9
    assert report["findings"] == []
    assert report["counters"]["guest1"]["tx_bytes"] >= SENT_BYTES

    [only_round] = report["rounds"]
    assert "no receive posted" in only_round["explanation"][0]
    server, client = only_round["guests"]
    # The server has no status, since --fail-fast has ended it.
    assert (server["name"], server["status"]) == ("guest0", None)
    assert (client["name"], client["status"]) == ("guest1", 3)
    # JSON can hold every character, so only the invalid byte is replaced.
    ending = '<a>&]]>"\0\1\ufffd\uffff \033]\t\033[1mend'
    assert client["stdout"].endswith(ending)


def check_junit(root):
    client = root.find("*/testcase[@name='guest1']")
    assert client.find("failure").get("message") == "status 3, seed 9"
    # XML cannot hold control characters, and colours are left out.
    ending = '<a>&]]>"\ufffd\ufffd ]\tend'
    assert client.find("system-out").text.endswith(ending)
    assert root.find("*/testcase[@name='guest0']/error") is not None
    sent = root.find(".//property[@name='guest1.tx_bytes']")
    assert int(sent.get("value")) >= SENT_BYTES


with open("a.json") as file:
    check_json(json.load(file))
check_junit(ElementTree.parse("a.XML").getroot())
