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

# CRIU knows no POSIX message queues. Empty ones are made again, and one with messages fails the
# dump. Both run in the guest's IPC namespace.
_MESSAGE_QUEUES = (
    Insertion(
        "../images/ipc-var.proto",
        "\trepeated uint32\t\t\tsem_ctls",
        """
        message aenv_queue {
            required string name = 1;
            required uint32 mode = 2;
            required uint32 uid = 3;
            required uint32 gid = 4;
            required uint32 length = 5;
            required uint32 size = 6;
        }
        repeated aenv_queue aenv_queues = 1000;
        """,
    ),
    Insertion(
        "ipc_ns.c",
        "static int dump_ipc_var(",
        """
        #include <dirent.h>
        #include <mqueue.h>
        #include <sys/stat.h>

        static int aenv_note_queue(IpcVarEntry *all, int fd, const char *name)
        {
            IpcVarEntry__AenvQueue *queue = xmalloc(sizeof(*queue));
            struct mq_attr shape;
            struct stat file;

            if (!queue || fstat(fd, &file) || syscall(SYS_mq_getsetattr, fd, NULL, &shape) ||
                shape.mq_curmsgs || close(fd) ||
                xrealloc_safe(&all->aenv_queues, ++all->n_aenv_queues * sizeof(queue))) {
                pr_err("POSIX message queue /%s\\n", name);
                return -1;
            }
            ipc_var_entry__aenv_queue__init(queue);
            queue->name = xstrdup(name);
            queue->mode = file.st_mode & 07777;
            queue->uid = userns_uid(file.st_uid);
            queue->gid = userns_gid(file.st_gid);
            queue->length = shape.mq_maxmsg;
            queue->size = shape.mq_msgsize;
            all->aenv_queues[all->n_aenv_queues - 1] = queue;
            return 0;
        }

        static int aenv_note_queues(IpcVarEntry *all)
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
                return -1;
            }
            while ((entry = readdir(queues)))
                if (entry->d_type != DT_DIR &&
                    aenv_note_queue(all, openat(dirfd(queues), entry->d_name, 0), entry->d_name))
                    return -1;
            return 0;
        }
        """,
    ),
    Insertion(
        "ipc_ns.c",
        "\tret = pb_write_one(img, &var, PB_IPC_VAR);",
        "if ((ret = aenv_note_queues(&var))) goto err;",
    ),
    Insertion(
        "ipc_ns.c",
        "\tipc_var_entry__free_unpacked(var, NULL);",
        """
        for (size_t at = 0; at < var->n_aenv_queues; at++) {
            IpcVarEntry__AenvQueue *queue = var->aenv_queues[at];
            struct mq_attr shape = { .mq_maxmsg = queue->length, .mq_msgsize = queue->size };
            int fd = syscall(SYS_mq_open, queue->name, O_CREAT | O_RDWR, 0600, &shape);

            if (fchown(fd, queue->uid, queue->gid) || fchmod(fd, queue->mode) || close(fd)) {
                pr_err("Can't make the POSIX message queue /%s\\n", queue->name);
                ret = -1;
            }
        }
        """,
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
