"""Holds heaps of random bytes, and answers the Python that is sent to /tmp/heap with its value."""

import ctypes
import hashlib
import mmap
import os
import random
import socket
import threading

MIB = 1 << 20
libc = ctypes.CDLL(None)
libc.mmap.restype = libc.mremap.restype = ctypes.c_void_p
heaps = {}


def fill(name, start, end):
    for at in range(start, end, MIB):
        heaps[name][at : min(at + MIB, end)] = os.urandom(min(MIB, end - at))


def new(name, mib):
    heaps[name] = mmap.mmap(-1, mib * MIB, mmap.MAP_PRIVATE)
    fill(name, 0, mib * MIB)


def digest():
    return {name: hashlib.md5(heap).hexdigest() for name, heap in heaps.items()}


def disturb(seed):
    """Changes the heaps in each way that the kernel must notice."""
    choose = random.Random(seed)
    for name, heap in list(heaps.items()):
        pages = len(heap) // 4096

        def page(pages=pages):
            return choose.randrange(pages - 8) * 4096

        for _ in range(20):
            heap[page() + 7] ^= 1
        heap.madvise(mmap.MADV_DONTNEED, page(), 8 * 4096)
        heap.madvise(mmap.MADV_DONTNEED, at := page(), 4096)
        heap[at + 1] = 1
        with open("/dev/urandom", "rb", 0) as source:
            source.readinto(memoryview(heap)[(at := page()) : at + 9000])
        with open("/proc/self/mem", "r+b", 0) as memory:
            address = ctypes.addressof(ctypes.c_char.from_buffer(heap))
            os.pwrite(memory.fileno(), os.urandom(8), address + page())
        thread = threading.Thread(target=fill, args=(name, at := page(), at + 4096))
        thread.start()
        thread.join()
        if choose.random() < 0.2:
            heap.resize(len(heap) + choose.choice((-1, 3)) * MIB)
        elif choose.random() < 0.2:
            size = len(heap) // MIB
            heap.close()
            new(name, size)  # most likely at the same address
    if not os.fork():
        os._exit(0)
    os.wait()


server = socket.socket(socket.AF_UNIX)
server.bind("/tmp/heap")
server.listen()
print("ready")
while True:
    with server.accept()[0] as connection:
        connection.sendall(str(eval(connection.recv(4096))).encode())
