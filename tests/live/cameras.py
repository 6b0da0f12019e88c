"""Mock cameras on loopback. Each handler gets a connection, and the number of those before it."""

import re
import socket
import struct
import threading
from contextlib import contextmanager, suppress
from itertools import count

import PIL.Image

from tests.support.media_fixtures import counter_frame, image_bytes


@contextmanager
def camera(handle):
    """Yields its address."""

    def answer(connection, number):
        with connection, connection.makefile("rwb", buffering=0) as stream, suppress(OSError):
            handle(stream, number)

    def accept():
        with suppress(OSError):
            for number in count():
                threading.Thread(target=answer, args=(listener.accept()[0], number), daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        try:
            yield f"127.0.0.1:{listener.getsockname()[1]}"
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def read_request(stream):
    return b"".join(iter(lambda: stream.readline().strip(b"\r\n") + b"\n", b"\n")).decode()


def send_file(stream, data):
    stream.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data))


def send_jpegs(stream, numbers, pause):
    stream.write(b"HTTP/1.1 200 OK\r\nContent-Type: multipart/x-mixed-replace; boundary=next\r\n\r\n")
    for number in numbers:
        jpeg = image_bytes(PIL.Image.fromarray(counter_frame(number)), "JPEG")
        stream.write(
            b"--next\r\nContent-Type: image/jpeg\r\nContent-Length: %d\r\n\r\n%b\r\n" % (len(jpeg), jpeg)
        )
        threading.Event().wait(pause)


def send_by_rtsp(stream, transport_stream):
    """MPEG-TS in RTP, within the TCP connection."""
    description = "v=0\r\ns=-\r\nt=0 0\r\nm=video 0 RTP/AVP 33\r\na=control:track\r\n"
    replies = {
        "DESCRIBE": f"Content-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }
    method = ""
    while method != "PLAY" and (request := read_request(stream)):
        method, turn = request.split()[0], re.search(r"CSeq: (\d+)", request)[1]
        rest = replies.get(method, "\r\n")
        stream.write(f"RTSP/1.0 200 OK\r\nCSeq: {turn}\r\n{rest}".encode())
    for number, start in enumerate(range(0, len(transport_stream), 188)):
        packet = (
            struct.pack(">BBHII", 0x80, 33, number, number * 900, 1) + transport_stream[start : start + 188]
        )
        stream.write(b"$\0" + struct.pack(">H", len(packet)) + packet)
