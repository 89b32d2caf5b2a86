/* The workloads by which this project is compared with other MPI libraries.
 *
 *   mpi_baseline ROW BYTES   prints nanoseconds per operation: the median of 5 batches
 *
 * Every workload writes a marker into its data, and aborts if the marker does not arrive.
 * Rows whose name ends in _heap use malloc memory; the others use the library's allocator. */
#include "timing.h"

enum { WINDOW_SIZE = 64, DEPTH = 4096, REGION_COUNT = 1000, BLOCK_COUNT = 16 };

/* ---- Point to point ---- */

static uint64_t *out, *in;
static MPI_Request requests[DEPTH];

static void receive(void *buffer, size_t size, int from, int tag) {
    MPI_Recv(buffer, size, MPI_BYTE, from, tag, WORLD, MPI_STATUS_IGNORE);
}

static void pingpong(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 1) receive(in, bytes, 0, 0);
        write_marker(out, i);
        MPI_Send(out, bytes, MPI_BYTE, 1 - rank, 0, WORLD);
        if (rank == 0) receive(in, bytes, 1, 0);
        require(has_marker(in, i), "pingpong");
    }
}

/* As an application does it: each side updates every cache line of what it received, and sends it back. */
static void echo(long rounds) {
    static uint64_t hops;
    for (long i = 0; i < rounds; i++) {
        if (rank == 1) receive(in, bytes, 0, 0);
        for (size_t word = 0; word < bytes / 8; word += 8) in[word]++;
        MPI_Send(in, bytes, MPI_BYTE, 1 - rank, 0, WORLD);
        if (rank == 0) receive(in, bytes, 1, 0);
    }
    hops += 2 * rounds;
    for (size_t word = 0; word < bytes / 8; word += 8) require(in[word] == hops, "echo");
}

/* WINDOW_SIZE messages in flight, each with its own buffers, then one acknowledgment. */
static void stream(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        for (int m = 0; m < WINDOW_SIZE; m++) {
            uint64_t *buffer = in + m * (bytes / 8);
            if (rank == 0) write_marker(buffer, i), MPI_Isend(buffer, bytes, MPI_BYTE, 1, 0, WORLD, &requests[m]);
            else MPI_Irecv(buffer, bytes, MPI_BYTE, 0, 0, WORLD, &requests[m]);
        }
        MPI_Waitall(WINDOW_SIZE, requests, MPI_STATUSES_IGNORE);
        for (int m = 0; m < WINDOW_SIZE; m++) require(has_marker(in + m * (bytes / 8), i), "stream");
        if (rank == 0) receive(NULL, 0, 1, 1);
        else MPI_Send(NULL, 0, MPI_BYTE, 0, 1, WORLD);
    }
}

/* DEPTH receives with distinct tags, matched in the reverse of the order of posting. */
static void deep_match(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 1)
            for (int t = 0; t < DEPTH; t++) MPI_Irecv(in + t, 8, MPI_BYTE, 0, t, WORLD, &requests[t]);
        MPI_Barrier(WORLD);
        if (rank == 0)
            for (uint64_t t = DEPTH; t-- > 0;) out[0] = t + i, MPI_Send(out, 8, MPI_BYTE, 1, t, WORLD);
        if (rank == 1) {
            MPI_Waitall(DEPTH, requests, MPI_STATUSES_IGNORE);
            for (int t = 0; t < DEPTH; t++) require(in[t] == (uint64_t)(t + i), "deep_match");
        }
        MPI_Barrier(WORLD);
    }
}

static void halo(long rounds) {
    int left = (rank + rank_count - 1) % rank_count, right = (rank + 1) % rank_count;
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Sendrecv(out, bytes, MPI_BYTE, right, 0, in, bytes, MPI_BYTE, left, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Sendrecv(in, bytes, MPI_BYTE, left, 1, out, bytes, MPI_BYTE, right, 1, WORLD, MPI_STATUS_IGNORE);
        require(has_marker(in, i) && has_marker(out, i), "halo");
    }
}

static void alltoall(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        for (int r = 0; r < rank_count; r++) write_marker(out + r * (bytes / 8), i + rank);
        MPI_Alltoall(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, WORLD);
        for (int r = 0; r < rank_count; r++) require(has_marker(in + r * (bytes / 8), i + r), "alltoall");
    }
}

/* ---- One-sided, on a dynamic window: rank 0 is the origin, rank 1 the target ---- */

static MPI_Win window;
static MPI_Aint remote[REGION_COUNT];
static const uint64_t FIRST_MARKER = 0x5eed;

static void attach_regions(int active_region_count) {
    MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &window);
    for (int r = 0; rank == 1 && r < active_region_count; r++) {
        uint64_t *memory = allocate(bytes);
        write_marker(memory, FIRST_MARKER + r);
        MPI_Win_attach(window, memory, bytes);
        MPI_Get_address(memory, &remote[r]);
    }
    MPI_Bcast(remote, active_region_count, MPI_AINT, 1, WORLD);
}

static void lock_target(int kind) { MPI_Win_lock(kind, 1, 0, window); }
static void unlock_target(void) { MPI_Win_unlock(1, window); }
static void put_block(void) { MPI_Put(out, bytes, MPI_BYTE, 1, remote[0], bytes, MPI_BYTE, window); }

static void get_region(int region) {
    MPI_Request request;
    write_marker(in, 0);
    MPI_Rget(in, bytes, MPI_BYTE, 1, remote[region], bytes, MPI_BYTE, window, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
}

static void put_flush(long rounds) {
    if (rank != 0) return;
    lock_target(MPI_LOCK_SHARED);
    for (long i = 1; i <= rounds; i++) write_marker(out, i), put_block(), MPI_Win_flush(1, window);
    get_region(0), require(has_marker(in, rounds), "put_flush");
    unlock_target();
}

static void lock_put(long rounds) {
    if (rank != 0) return;
    for (long i = 1; i <= rounds; i++) write_marker(out, i), lock_target(MPI_LOCK_EXCLUSIVE), put_block(), unlock_target();
    lock_target(MPI_LOCK_SHARED), get_region(0), require(has_marker(in, rounds), "lock_put"), unlock_target();
}

static int active_region_count = 1;

static void rget(long rounds) {
    if (rank != 0) return;
    lock_target(MPI_LOCK_SHARED);
    for (long i = 0; i < rounds; i++) {
        int region = i * 7 % active_region_count;
        get_region(region), require(has_marker(in, FIRST_MARKER + region), "rget");
    }
    unlock_target();
}

static void fetch_add(long rounds) {
    static uint64_t added;
    uint64_t one = 1, fetched;
    if (rank != 0) return;
    lock_target(MPI_LOCK_SHARED);
    for (long i = 0; i < rounds; i++) {
        MPI_Fetch_and_op(&one, &fetched, MPI_UINT64_T, 1, remote[0], MPI_SUM, window);
        MPI_Win_flush(1, window);
        require(fetched == FIRST_MARKER + added++, "fetch_add");
    }
    unlock_target();
}

static void accumulate(long rounds) {
    static uint64_t added;
    if (rank != 0) return;
    write_marker(out, 1);
    lock_target(MPI_LOCK_SHARED);
    for (long i = 0; i < rounds; i++, added++) {
        MPI_Accumulate(out, bytes / 8, MPI_UINT64_T, 1, remote[0], bytes / 8, MPI_UINT64_T, MPI_SUM, window);
        MPI_Win_flush(1, window);
    }
    get_region(0), require(has_marker(in, FIRST_MARKER + added), "accumulate");
    unlock_target();
}

/* The target attaches a buffer, the origin reads it once, the target detaches it. */
static void attach_get(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 1) {
            write_marker(out, i);
            MPI_Win_attach(window, out, bytes);
            MPI_Get_address(out, &remote[0]);
            MPI_Send(remote, 1, MPI_AINT, 0, 0, WORLD);
            receive(NULL, 0, 0, 1);
            MPI_Win_detach(window, out);
        } else {
            MPI_Recv(remote, 1, MPI_AINT, 1, 0, WORLD, MPI_STATUS_IGNORE);
            lock_target(MPI_LOCK_SHARED), get_region(0), unlock_target();
            require(has_marker(in, i), "attach_get");
            MPI_Send(NULL, 0, MPI_BYTE, 1, 1, WORLD);
        }
    }
}

/* An I/O server's cycle: pull BLOCK_COUNT blocks under a shared lock, then report them free under an exclusive one. */
static void pull(long rounds) {
    if (rank != 0) return;
    for (long i = 1; i <= rounds; i++) {
        lock_target(MPI_LOCK_SHARED);
        for (int b = 0; b < BLOCK_COUNT; b++) {
            write_marker(in + b * (bytes / 8), 0);
            MPI_Rget(in + b * (bytes / 8), bytes, MPI_BYTE, 1, remote[b], bytes, MPI_BYTE, window, &requests[b]);
        }
        for (int is_complete = 0; !is_complete;) MPI_Testall(BLOCK_COUNT, requests, &is_complete, MPI_STATUSES_IGNORE);
        unlock_target();
        for (int b = 0; b < BLOCK_COUNT; b++) require(has_marker(in + b * (bytes / 8), FIRST_MARKER + b), "pull");
        lock_target(MPI_LOCK_EXCLUSIVE), MPI_Put(&i, 8, MPI_BYTE, 1, remote[BLOCK_COUNT], 8, MPI_BYTE, window), unlock_target();
    }
}

/* `pull`, while the target computes and enters the library only once every 10 ms. */
static void pull_busy(long rounds) {
    if (rank == 0) return pull(rounds), (void)MPI_Send(NULL, 0, MPI_BYTE, 1, 0, WORLD);
    MPI_Request finished;
    MPI_Irecv(NULL, 0, MPI_BYTE, 0, 0, WORLD, &finished);
    for (int is_complete = 0; !is_complete; MPI_Test(&finished, &is_complete, MPI_STATUS_IGNORE))
        for (double deadline = get_seconds() + 0.01; get_seconds() < deadline;) {}
}

static void create_window(long rounds) {
    for (long i = 0; i < rounds; i++) {
        MPI_Win new_window;
        MPI_Win_create_dynamic(MPI_INFO_NULL, WORLD, &new_window);
        MPI_Win_free(&new_window);
    }
}

static const struct {
    const char *name;
    void (*batch)(long);
    double operations_per_round;
    int buffer_count; /* local buffers of `bytes` each */
    int region_count; /* regions that the target attaches; -1 for no window */
} ROWS[] = {
    {"pingpong", pingpong, 2, 1, -1},     {"echo", echo, 2, 1, -1},
    {"stream", stream, WINDOW_SIZE, WINDOW_SIZE, -1}, {"deep_match", deep_match, DEPTH, DEPTH, -1},
    {"halo", halo, 1, 1, -1},             {"alltoall", alltoall, 1, 64, -1},
    {"put_flush", put_flush, 1, 1, 1},    {"lock_put", lock_put, 1, 1, 1},
    {"rget", rget, 1, 1, 1},              {"rget_regions", rget, 1, 1, REGION_COUNT},
    {"fetch_add", fetch_add, 1, 1, 1},    {"accumulate", accumulate, 1, 1, 1},
    {"attach_get", attach_get, 1, 1, 0},  {"pull", pull, 1, BLOCK_COUNT, BLOCK_COUNT + 1},
    {"pull_busy", pull_busy, 1, BLOCK_COUNT, BLOCK_COUNT + 1}, {"create_window", create_window, 1, 1, -1},
};

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &rank_count);
    char *suffix = argc == 3 ? strstr(argv[1], "_heap") : NULL;
    if (suffix) uses_heap = 1, *suffix = 0;
    for (size_t r = 0; argc == 3 && r < sizeof ROWS / sizeof *ROWS; r++) {
        if (strcmp(argv[1], ROWS[r].name)) continue;
        bytes = strtoul(argv[2], NULL, 10);
        out = allocate(bytes * ROWS[r].buffer_count);
        in = allocate(bytes * ROWS[r].buffer_count);
        if (ROWS[r].region_count >= 0) attach_regions(active_region_count = ROWS[r].region_count);
        measure(WORLD, ROWS[r].batch, ROWS[r].operations_per_round);
        if (ROWS[r].region_count >= 0) MPI_Win_free(&window);
        return MPI_Finalize();
    }
    fprintf(stderr, "usage: mpi_baseline ROW BYTES (see mpi_baseline.tsv)\n");
    return MPI_Abort(WORLD, 2);
}
