"""On PYTHONPATH, this keeps a Python process and its children on this machine, and logs each attempt to leave it."""

import os
import sys

HERE = (None, "", "localhost", "127.0.0.1", "::1", "::ffff:127.0.0.1")


def guard(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        refused = arguments[1][0] not in HERE
    else:  # Any HTTP request is refused, since a proxy on this machine would carry it further.
        refused = event == "http.client.connect" or (event == "socket.getaddrinfo" and arguments[0] not in HERE)
    if refused:
        with open(os.environ["REFUSED_LOG"], "a") as log:  # noqa: PTH123
            print(sys.argv[0], event, arguments, file=log)
        raise OSError(f"{event} is refused in this test")


sys.addaudithook(guard)
