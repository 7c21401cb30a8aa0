"""Answers each connection with how many it has had, through pools, a lock and a manager."""

import multiprocessing
import socket
from multiprocessing.shared_memory import SharedMemory

if __name__ == "__main__":
    pools = [multiprocessing.get_context(way).Pool(2) for way in ("fork", "forkserver", "spawn")]
    manager, lock = multiprocessing.Manager(), multiprocessing.Lock()
    counts, shared = manager.list(), SharedMemory(create=True, size=1)
    listener = socket.create_server(("", 7000))
    while True:
        with listener.accept()[0] as connection, lock:
            shared.buf[0] += 1
            counts.append(shared.buf[0])
            (count,) = {pool.apply(max, [counts]) for pool in pools}
            connection.send(b"%d\n" % count)
