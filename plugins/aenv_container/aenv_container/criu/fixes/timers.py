"""POSIX timers that signal one thread."""

from aenv_container.criu.fixes.insertion import Insertion

INSERTIONS = (
    # CRIU has not yet noted the main thread's id. A timer whose thread has ended signals nobody.
    # The kernel does not say whose CPU time a timer counts; profilers signal that same thread.
    Insertion(
        "timer.c",
        "\tif (vtid == 0) {",
        """
        if (rtid == item->pid->real)
            vtid = vpid(item);
        if (!vtid) {
            pte->it_sigev_notify = SIGEV_NONE;
            return 0;
        }
        if ((int)pte->clock_id == -2 /* the calling thread's CPU time */)
            pte->clock_id = ~(unsigned int)vtid << 3 | 6;
        """,
    ),
)
