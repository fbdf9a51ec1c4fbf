"""Functions for a `Worker` to run, in a module that a fresh interpreter can import."""

import os
import signal
import subprocess


def echo(parent, *_args):
    parent.send(os.getpid())
    while True:
        parent.send(parent.receive())


def stop_in_a_message(parent, message):
    parent.send(os.getpid())
    parent.socket.setblocking(False)
    parent.send(message)
    os.kill(os.getpid(), signal.SIGSTOP)
    parent.receive()


def crash(parent):
    parent.send("last")
    raise ValueError("on purpose")


def start_a_child(parent):
    parent.send(subprocess.Popen(["sleep", "100"]).pid)
    parent.receive()
