"""POSIX timers that signal one thread, timerfds, and sleeps."""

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
    # A periodic timerfd shows no time left until its ticks are read, and CRIU would leave it off.
    # One that is off, but was once set to an absolute time, would go off at once.
    Insertion(
        "timerfd.c",
        "\t\tta->timerfd_n++;",
        """
        if (!tfe->vsec && !tfe->vnsec) {
            if (tfe->ticks)
                t->val.it_value = t->val.it_interval;
            t->settime_flags = 0;
        }
        """,
    ),
    # CRIU adds only the clock's seconds, so the timer would be up to a second early.
    Insertion(
        "pie/restorer.c",
        "\t\t\tt->val.it_value.tv_sec += (time_t)ts.tv_sec;",
        """
        if ((t->val.it_value.tv_nsec += ts.tv_nsec) >= 1000000000) {
            t->val.it_value.tv_nsec -= 1000000000;
            t->val.it_value.tv_sec++;
        }
        """,
    ),
    # On x86 CRIU ends a timed wait with EINTR, in the original too, so C's sleep() returns early.
    # Such a call starts again if it holds the time left or a deadline, or its caller could not
    # learn the time left. After an earlier thaw, only the arguments tell which call it is.
    Insertion(
        "../compel/arch/x86/src/lib/infect.c",
        "\t/* Did we come from a system call? */",
        """
        if (user_regs_native(regs) && (long)regs->native.ax == -ERESTART_RESTARTBLOCK) {
            enum { NANOSLEEP = 35, FUTEX = 202, RESTART = 219, CLOCK_NANOSLEEP = 230, UNTIL = 9 };
            user_regs_struct64 *r = &regs->native;
            long call = r->orig_ax;

            if (call == RESTART && r->di < 16 && !r->si && r->dx >> 32)
                call = CLOCK_NANOSLEEP;
            else if (call == RESTART && r->di == r->si && r->si >> 32)
                call = NANOSLEEP;
            if ((call == NANOSLEEP && (!r->si || r->si == r->di)) ||
                (call == CLOCK_NANOSLEEP && (!r->r10 || r->r10 == r->dx)) ||
                (call == FUTEX && (r->si & 127) == UNTIL)) {
                r->orig_ax = call;
                r->ax = -ERESTARTNOHAND;
            }
        }
        """,
    ),
)
