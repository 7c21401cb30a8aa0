"""Data that waits in the kernel. What CRIU would drop is kept, or fails the dump.

`obstacles` puts the errors into plain words.
"""

from aenv_container.criu.fixes.insertion import Insertion

_UNIX_SOCKETS = (
    # CRIU gives a pair up, with its data and options, if a file in its queue is not yet open.
    Insertion(
        "sk-unix.c",
        "\tif (chk_restored_scms(ui) || chk_restored_scms(peer))",
        "if (chk_restored_scms(ui) || chk_restored_scms(peer)) return 1;",
    ),
    # An empty datagram is not the end of a queue.
    Insertion(
        "sk-unix.c",
        "\tif (sk->rqlen != 0 && sk->state != TCP_LISTEN) {",
        "sk->rqlen |= sk->type == SOCK_DGRAM;",
    ),
    Insertion(
        "sk-queue.c",
        "\tpe.id_for = sock_id;",
        "if (dump_opt(sock_fd, SOL_SOCKET, SO_TYPE, &aenv_type)) goto err_set_sock;",
    ),
    Insertion("sk-queue.c", "\tint ret, size, orig_peek_off;", "int aenv_type;"),
    Insertion("sk-queue.c", "\t\tif (!ret)\n", "if (ret || aenv_type != SOCK_DGRAM)"),
)

# No process holds the end of a connection that is not yet accepted, or that was closed with data
# still to send. Between two programs of the guest, a copy could only reset it.
_TCP = (
    Insertion(
        "sk-inet.c",
        "static int can_dump_inet_sk(",
        """
        static bool aenv_unaccepted[1 << 16];
        static u16 aenv_closed_sender[1 << 16];

        static void aenv_note_unheld(struct inet_sk_desc *sk, int family)
        {
            u32 *peer = sk->dst_addr;
            int last = family == AF_INET ? 0 : 3;
            bool is_ipv4 = !last || (!peer[0] && !peer[1] && peer[2] == htonl(0xffff));

            if (memcmp(sk->src_addr, peer, 4 * last + 4) &&
                !(is_ipv4 && ntohl(peer[last]) >> 24 == 127))
                return;
            if (sk->state == TCP_ESTABLISHED || sk->state == TCP_CLOSE_WAIT)
                aenv_unaccepted[sk->src_port] = true;
            else if (sk->wqlen)
                aenv_closed_sender[sk->dst_port] = sk->src_port;
        }
        """,
    ),
    Insertion(
        "sk-inet.c",
        "\tret = sk_collect_one(m->idiag_inode, family, &d->sd, ns);",
        "if (type == SOCK_STREAM && !m->idiag_inode) aenv_note_unheld(d, family);",
    ),
    Insertion(
        "sk-inet.c",
        "\tif (sk->type != SOCK_STREAM && sk->type != SOCK_RAW) {",
        """
        if (sk->state == TCP_LISTEN && sk->rqlen && aenv_unaccepted[sk->src_port]) {
            pr_err("Unaccepted connection to port %u\\n", sk->src_port);
            return 0;
        }
        if (sk->state == TCP_ESTABLISHED && aenv_closed_sender[sk->src_port] == sk->dst_port) {
            pr_err("Unsent data of a closed socket for port %u\\n", sk->src_port);
            return 0;
        }
        """,
    ),
)

_INOTIFY = Insertion(
    "fsnotify.c",
    '\telse if (ret > 0)\n\t\tpr_warn("The %#08x inotify events will be dropped',
    """
    else if (ret > 0) {
        pr_err("Unread inotify events\\n");
        return -1;
    }
    """,
)

# This runs in a child of CRIU's that has entered the guest's IPC namespace.
_MESSAGE_QUEUES = (
    Insertion(
        "ipc_ns.c",
        "int dump_ipc_ns(int ns_id)",
        """
        #include <dirent.h>

        static int aenv_has_message_queue(void)
        {
            enum { FSOPEN = 430, FSCONFIG, FSMOUNT, CREATE = 6 };
            int context = syscall(FSOPEN, "mqueue", 0);
            struct dirent *entry;
            DIR *queues;

            if (context < 0 && errno == ENODEV)
                return 0;
            syscall(FSCONFIG, context, CREATE, NULL, NULL, 0);
            queues = fdopendir(openat(syscall(FSMOUNT, context, 0, 0), ".", O_RDONLY));
            if (!queues) {
                pr_perror("Can't list the POSIX message queues");
                return 1;
            }
            while ((entry = readdir(queues)) && entry->d_type == DT_DIR)
                ;
            if (entry)
                pr_err("POSIX message queue /%s\\n", entry->d_name);
            return !!entry;
        }
        """,
    ),
    Insertion(
        "ipc_ns.c",
        "\timgset = cr_imgset_open(ns_id, IPCNS, O_DUMP);",
        "if (aenv_has_message_queue()) return -1;",
    ),
)

# CRIU drops EFD_SEMAPHORE, which Linux shows from 6.5 on, and the upper half of the count.
_EVENTFDS = (
    Insertion(
        "../images/eventfd.proto",
        "\trequired uint64\t\tcounter",
        "optional bool aenv_semaphore = 1000;",
    ),
    Insertion(
        "eventfd.c",
        "\tefd.id = id;",
        """
        {
            char text[512] = "";
            int info = open_proc(PROC_SELF, "fdinfo/%d", lfd);

            if (info < 0 || read(info, text, sizeof(text) - 1) < 0 || close(info))
                return -1;
            efd.has_aenv_semaphore = efd.aenv_semaphore = !!strstr(text, "eventfd-semaphore: 1");
        }
        """,
    ),
    Insertion(
        "eventfd.c",
        "\tif (tmp < 0) {",
        """
        close(tmp);
        tmp = eventfd(0, info->efe->aenv_semaphore ? EFD_SEMAPHORE : 0);
        if (eventfd_write(tmp, info->efe->counter))
            tmp = -1;
        """,
    ),
)

# Each of thousands of processes may have its pipes.
_PIPES = Insertion(
    "include/pipes.h",
    "struct pipe_data_dump {",
    "#undef NR_PIPES_WITH_DATA\n#define NR_PIPES_WITH_DATA (1 << 16)",
)

INSERTIONS = (*_UNIX_SOCKETS, *_TCP, _INOTIFY, *_MESSAGE_QUEUES, *_EVENTFDS, _PIPES)
