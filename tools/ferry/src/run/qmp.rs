// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Sends a command to a QEMU over QMP, its JSON monitor protocol. A run uses it to pause the
//! guests.

use serde_json::{Deserializer, Value, json};
use std::{
    io::{self, BufReader, Write},
    os::unix::net::UnixStream,
    path::Path,
    time::Duration,
};

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);
/// QEMU copies a command's id into its reply, which tells the reply from the greeting and from
/// events.
const COMMAND_ID: &str = "ferry";

/// Has QEMU execute a command that takes no arguments, and waits for the reply. After a timeout,
/// QEMU still executes the command once it gets to it.
pub(super) fn execute(socket: &Path, command: &str) -> io::Result<()> {
    let mut stream = UnixStream::connect(socket)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;

    // QMP accepts no other command before the handshake.
    let handshake = json!({ "execute": "qmp_capabilities" });
    let request = json!({ "execute": command, "id": COMMAND_ID });
    stream.write_all(format!("{handshake}{request}").as_bytes())?;

    for message in Deserializer::from_reader(BufReader::new(stream)).into_iter::<Value>() {
        if message?["id"] == COMMAND_ID {
            break;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::{os::unix::net::UnixListener, thread};

    #[test]
    fn a_command_follows_the_handshake_and_waits_for_its_own_reply() {
        let dir = tempfile::tempdir().unwrap();
        let socket = dir.path().join("qmp");
        let listener = UnixListener::bind(&socket).unwrap();
        let client = thread::spawn(move || execute(&socket, "stop"));

        let (mut qemu, _address) = listener.accept().unwrap();
        let mut requests =
            Deserializer::from_reader(qemu.try_clone().unwrap()).into_iter::<Value>();
        let handshake = requests.next().unwrap().unwrap();
        assert_eq!(handshake["execute"], "qmp_capabilities");
        let request = requests.next().unwrap().unwrap();
        assert_eq!(request["execute"], "stop");

        // QEMU's greeting, its reply to the handshake, and an event: none may end the wait.
        for message in [
            json!({ "QMP": {} }),
            json!({ "return": {} }),
            json!({ "event": "STOP" }),
        ] {
            writeln!(qemu, "{message}").unwrap();
        }
        // The time is arbitrary. A client that mistook any of those three messages for its reply
        // would return meanwhile.
        thread::sleep(Duration::from_millis(50));
        assert!(!client.is_finished());

        let reply = json!({ "return": {}, "id": request["id"] });
        qemu.write_all(reply.to_string().as_bytes()).unwrap();
        client.join().unwrap().unwrap();
    }
}
