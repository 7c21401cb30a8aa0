"""The size of memory that sysinfo(2) gives."""

from aenv_container.criu.fixes.insertion import Insertion

# CRIU cannot restore a seccomp filter's listener, and cannot run under a filter itself. So the
# first process loads the filter that the launcher offers, before it forks, and sends the listener
# to the sandbox's sizer. launcher/size_call.c does the same at a boot.
INSERTIONS = (
    Insertion(
        "cr-restore.c",
        "\t\t/* Wait prepare_userns */",
        """
        if (!access("/tmp/sysinfo.bpf", F_OK)) {
            struct sockaddr_un sizer = { AF_UNIX, "/tmp/sysinfo.sock" };
            long long code[32];
            int file = open("/tmp/sysinfo.bpf", O_RDONLY);
            struct { unsigned short length; void *code; } filter = {
                read(file, code, sizeof(code)) / sizeof(*code), code
            };
            /* SET_MODE_FILTER, with SPEC_ALLOW, NEW_LISTENER and WAIT_KILLABLE_RECV */
            int listener = syscall(__NR_seccomp, 1, 4 | 8 | 32, &filter);
            int sender = socket(AF_UNIX, SOCK_DGRAM, 0);

            if (listener < 0 || send_fd(sender, &sizer, sizeof(sizer), listener)) {
                pr_perror("Can't pass sysinfo to the sizer");
                goto err;
            }
            close(file);
            close(listener);
            close(sender);
        }
        """,
    ),
)
