/* Further patterns of communication. They run on every MPI library, Farside's too.
 *
 *   patterns ROW BYTES   prints nanoseconds per operation: the median of 5 batches
 *
 * Messages use malloc memory, and so do the windows of rows that end in _heap. Other windows use the
 * library's allocator. */
#include "timing.h"

#include <pthread.h>
#include <unistd.h>

enum { WINDOW_SIZE = 64, REQUEST_COUNT = 256, PENDING = 40960 };

static uint64_t *out, *in;
static MPI_Request requests[PENDING];
static MPI_Win window;
static uint64_t *window_memory;

static uint64_t *get_buffer(uint64_t *buffers, int index) { return buffers + index * (bytes / 8); }
static void send(const void *data, int size, int to, int tag) { MPI_Send(data, size, MPI_BYTE, to, tag, WORLD); }
static void receive(void *buffer, int size, int from, int tag) {
    MPI_Recv(buffer, size, MPI_BYTE, from, tag, WORLD, MPI_STATUS_IGNORE);
}

/* ---- Point to point ---- */

/* A ping-pong of `count` elements, whose first byte is checked. */
static void run_pingpong(long rounds, char *data, int count, MPI_Datatype type, int from, int tag) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 0) *data = i, MPI_Send(data, count, type, 1, tag, WORLD), *data = ~i;
        MPI_Recv(data, count, type, from, tag, WORLD, MPI_STATUS_IGNORE);
        require(*data == (char)i, "a ping-pong");
        if (rank == 1) MPI_Send(data, count, type, 0, tag, WORLD);
    }
}

static void unaligned(long rounds) { run_pingpong(rounds, (char *)in + 3, bytes, MPI_BYTE, 1 - rank, 0); }
static void any_source(long rounds) { run_pingpong(rounds, (char *)in, bytes, MPI_BYTE, MPI_ANY_SOURCE, 0); }

/* Every other word. */
static void strided(long rounds) {
    MPI_Datatype type;
    MPI_Type_vector(bytes / 8, 1, 2, MPI_UINT64_T, &type);
    MPI_Type_commit(&type);
    run_pingpong(rounds, (char *)in, 1, type, 1 - rank, 0);
    MPI_Type_free(&type);
}

/* Ranks 0 and 1 run a ping-pong after receiving from all other ranks. Those sleep, and probe once per second. */
static void among_idle(void) {
    MPI_Comm active_ranks;
    MPI_Comm_split(WORLD, rank < 2, 0, &active_ranks);
    for (int active_rank = 0; active_rank < 2; active_rank++) {
        if (rank > 1) send(NULL, 0, active_rank, 1);
        for (int idle_rank = 2; rank == active_rank && idle_rank < rank_count; idle_rank++) receive(NULL, 0, idle_rank, 1);
    }
    if (rank < 2) usleep(300000), measure(active_ranks, unaligned, 2);
    for (int idle_rank = 2; rank == 0 && idle_rank < rank_count; idle_rank++) send(NULL, 0, idle_rank, 1);
    for (int is_finished = 0; rank > 1 && !is_finished; MPI_Iprobe(0, 1, WORLD, &is_finished, MPI_STATUS_IGNORE)) sleep(1);
    if (rank > 1) receive(NULL, 0, 0, 1);
    MPI_Comm_free(&active_ranks);
}

/* WINDOW_SIZE messages arrive before any receive is posted. */
static void unexpected(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 0) {
            for (int m = 0; m < WINDOW_SIZE; m++)
                write_marker(get_buffer(out, m), i), MPI_Isend(get_buffer(out, m), bytes, MPI_BYTE, 1, m, WORLD, &requests[m]);
            send(NULL, 0, 1, WINDOW_SIZE);
            MPI_Waitall(WINDOW_SIZE, requests, MPI_STATUSES_IGNORE);
            receive(NULL, 0, 1, 0);
        } else {
            receive(NULL, 0, 0, WINDOW_SIZE);
            for (int m = 0; m < WINDOW_SIZE; m++) receive(in, bytes, 0, m), require(has_marker(in, i), "unexpected");
            send(NULL, 0, 0, 0);
        }
    }
}

/* Each rank posts `count` receives, and sends as many messages. */
static void run_exchange(long rounds, int count) {
    for (long i = 1; i <= rounds; i++) {
        for (int m = 0; m < count; m++) MPI_Irecv(get_buffer(in, m), bytes, MPI_BYTE, 1 - rank, m % 1024, WORLD, &requests[m]);
        for (int m = 0; m < count; m++) {
            write_marker(get_buffer(out, m), i);
            MPI_Isend(get_buffer(out, m), bytes, MPI_BYTE, 1 - rank, m % 1024, WORLD, &requests[count + m]);
        }
        MPI_Waitall(2 * count, requests, MPI_STATUSES_IGNORE);
        for (int m = 0; m < count; m++) require(has_marker(get_buffer(in, m), i), "two-way traffic");
    }
}

static void two_way(long rounds) { run_exchange(rounds, WINDOW_SIZE); }
static void pending(long rounds) { run_exchange(rounds, PENDING / 2); }

/* A server's loop: of REQUEST_COUNT receives, one is answered at a time. */
static void test_any(long rounds) {
    int index, flag;
    for (int m = 0; m < REQUEST_COUNT; m++) MPI_Irecv(get_buffer(in, m), bytes, MPI_BYTE, 1 - rank, m, WORLD, &requests[m]);
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        if (rank == 0) send(out, bytes, 1, i % REQUEST_COUNT);
        do MPI_Testany(REQUEST_COUNT, requests, &index, &flag, MPI_STATUS_IGNORE);
        while (!flag);
        require(has_marker(get_buffer(in, index), i), "test_any");
        MPI_Irecv(get_buffer(in, index), bytes, MPI_BYTE, 1 - rank, index, WORLD, &requests[index]);
        if (rank == 1) send(out, bytes, 0, index);
    }
    MPI_Barrier(WORLD);
    for (int m = 0; m < REQUEST_COUNT; m++) send(out, bytes, 1 - rank, m);
    MPI_Waitall(REQUEST_COUNT, requests, MPI_STATUSES_IGNORE);
}

static void sendrecv(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Sendrecv(out, bytes, MPI_BYTE, 1 - rank, 0, in, bytes, MPI_BYTE, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
        require(has_marker(in, i), "sendrecv");
    }
}

/* The next three rewrite each payload before it is sent, and read every cache line that arrives. */
static void send_fresh(long round) { send(memset(out, round, bytes), bytes, 1 - rank, 0); }

static void verify_payload(long round) {
    char difference = 0;
    for (size_t offset = 0; offset < bytes; offset += 64) difference |= ((char *)in)[offset] ^ (char)round;
    require(!difference, "a fresh payload");
}

static void fresh_pingpong(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 0) send_fresh(i);
        receive(in, bytes, 1 - rank, 0), verify_payload(i);
        if (rank == 1) send_fresh(i);
    }
}

static void fresh_stream(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == 0) send_fresh(i);
        else receive(in, bytes, 0, 0), verify_payload(i);
    }
    MPI_Barrier(WORLD);
}

static void fresh_exchange(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        MPI_Irecv(in, bytes, MPI_BYTE, 1 - rank, 0, WORLD, &requests[0]);
        MPI_Isend(memset(out, i, bytes), bytes, MPI_BYTE, 1 - rank, 0, WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        verify_payload(i);
    }
}

/* Each of the other ranks sends WINDOW_SIZE messages to rank 0. An operation is one from each. */
static void fan_in(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        for (int m = 0; rank > 0 && m < WINDOW_SIZE; m++) send(out, bytes, 0, 0);
        for (int m = 0; rank == 0 && m < WINDOW_SIZE * (rank_count - 1); m++)
            receive(in, bytes, MPI_ANY_SOURCE, 0), require(has_marker(in, i), "fan_in");
        MPI_Barrier(WORLD);
    }
}

static void *run_second_thread(void *rounds) {
    run_pingpong(*(long *)rounds, (char *)out, bytes, MPI_BYTE, 1 - rank, 1);
    return NULL;
}

/* The ping-pong runs on a thread other than the one that initialized MPI. */
static void other_thread(long rounds) {
    pthread_t thread;
    require(!pthread_create(&thread, NULL, run_second_thread, &rounds) && !pthread_join(thread, NULL), "a thread");
}

/* ---- Datatypes: every payload is rewritten and read ---- */

/* Exchanges `count` elements of `type`, in which the words at `get_index` are payload. */
static void run_typed_exchange(long rounds, MPI_Datatype type, int count, long word_count, long (*get_index)(long)) {
    long *indices = malloc(word_count * sizeof *indices);
    for (long w = 0; w < word_count; w++) indices[w] = get_index(w);
    MPI_Type_commit(&type);
    for (long i = 1; i <= rounds; i++) {
        uint64_t sum = 0;
        for (long w = 0; w < word_count; w++) out[indices[w]] = i;
        MPI_Irecv(in, count, type, 1 - rank, 0, WORLD, &requests[0]);
        MPI_Isend(out, count, type, 1 - rank, 0, WORLD, &requests[1]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        for (long w = 0; w < word_count; w++) sum += in[indices[w]];
        require(sum == (uint64_t)(i * word_count), "a typed exchange");
    }
    MPI_Type_free(&type);
    free(indices);
}

/* A face of a cube of words with one layer of ghost cells, perpendicular to `face_axis`. */
static int face_axis, face_width;
static long get_face_index(long word) {
    long position[3] = {1, 1, 1};
    position[face_axis == 0] += word / face_width, position[face_axis == 2 ? 1 : 2] += word % face_width;
    return (position[0] * (face_width + 2) + position[1]) * (face_width + 2) + position[2];
}

static void run_face_exchange(long rounds, int axis) {
    MPI_Datatype type;
    for (face_axis = axis, face_width = 1; (size_t)(face_width + 1) * (face_width + 1) <= bytes / 8;) face_width++;
    int sizes[] = {face_width + 2, face_width + 2, face_width + 2}, face_sizes[] = {face_width, face_width, face_width};
    face_sizes[axis] = 1;
    MPI_Type_create_subarray(3, sizes, face_sizes, (int[]){1, 1, 1}, MPI_ORDER_C, MPI_UINT64_T, &type);
    run_typed_exchange(rounds, type, 1, face_width * face_width, get_face_index);
}

static void face_rows(long rounds) { run_face_exchange(rounds, 1); }
static void face_points(long rounds) { run_face_exchange(rounds, 2); }

/* Blocks of one to three words, with irregular gaps. */
static long get_block_start(long block) { return 8 * block + block * 7919 % 13 % 5; }
static long get_indexed_index(long word) {
    int block = word % 6 < 1 ? 0 : word % 6 < 3 ? 1 : 2;
    return get_block_start(word / 6 * 3 + block) + word % 6 - block * (block + 1) / 2;
}

static void indexed(long rounds) {
    MPI_Datatype type;
    int block_count = bytes / 48 * 3, *lens = malloc(2 * block_count * sizeof *lens), *starts = lens + block_count;
    for (int b = 0; b < block_count; b++) lens[b] = 1 + b % 3, starts[b] = get_block_start(b);
    MPI_Type_indexed(block_count, lens, starts, MPI_UINT64_T, &type);
    run_typed_exchange(rounds, type, 1, 2 * block_count, get_indexed_index);
    free(lens);
}

/* Of each 64-byte struct: three doubles, an int, a word and a char. */
static long get_struct_index(long element) { return 8 * element + 6; }

static void structs(long rounds) {
    MPI_Datatype type, types[] = {MPI_DOUBLE, MPI_INT, MPI_UINT64_T, MPI_CHAR};
    MPI_Type_create_struct(4, (int[]){3, 1, 1, 1}, (MPI_Aint[]){0, 32, 48, 60}, types, &type);
    run_typed_exchange(rounds, type, bytes / 37, bytes / 37, get_struct_index);
}

/* ---- Request arrays and probes ---- */

/* REQUEST_COUNT receives complete one at a time, in a scattered order. */
static void wait_any(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        for (int m = 0; m < REQUEST_COUNT; m++) MPI_Irecv(get_buffer(in, m), bytes, MPI_BYTE, 1 - rank, m, WORLD, &requests[m]);
        write_marker(out, i);
        for (int m = 0, index; m < REQUEST_COUNT; m++) {
            send(out, bytes, 1 - rank, m * 101 % REQUEST_COUNT);
            MPI_Waitany(REQUEST_COUNT, requests, &index, MPI_STATUS_IGNORE);
            require(has_marker(get_buffer(in, index), i), "wait_any");
        }
    }
}

/* A stream of messages whose lengths vary up to `bytes`. */
static void matched_probe(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        int len = 1 + i * 7919 % bytes, count;
        MPI_Message message;
        MPI_Status status;
        if (rank == 1) memset(out, i, len), send(out, len, 0, 0);
        if (rank == 1) continue;
        MPI_Mprobe(MPI_ANY_SOURCE, 0, WORLD, &message, &status), MPI_Get_count(&status, MPI_BYTE, &count);
        MPI_Mrecv(in, count, MPI_BYTE, &message, MPI_STATUS_IGNORE);
        memset(out, i, len), require(count == len && !memcmp(in, out, len), "matched_probe");
    }
}

/* ---- Collectives ---- */

static void barrier(long rounds) {
    for (long i = 0; i < rounds; i++) MPI_Barrier(WORLD);
}

static void broadcast(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        if (rank == i % rank_count) write_marker(in, i);
        MPI_Bcast(in, bytes, MPI_BYTE, i % rank_count, WORLD);
        require(has_marker(in, i), "broadcast");
    }
}

static void allgather(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i + rank);
        MPI_Allgather(out, bytes, MPI_BYTE, in, bytes, MPI_BYTE, WORLD);
        for (int r = 0; r < rank_count; r++) require(has_marker(get_buffer(in, r), i + r), "allgather");
    }
}

static void reduce(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Reduce(out, in, bytes / 8, MPI_UINT64_T, MPI_SUM, i % rank_count, WORLD);
        require(rank != i % rank_count || has_marker(in, i * rank_count), "reduce");
    }
}

static void allreduce(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Allreduce(out, in, bytes / 8, MPI_UINT64_T, MPI_SUM, WORLD);
        require(has_marker(in, i * rank_count), "allreduce");
    }
}

static void iallreduce(long rounds) {
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Iallreduce(out, in, bytes / 8, MPI_UINT64_T, MPI_SUM, WORLD, requests);
        MPI_Wait(requests, MPI_STATUS_IGNORE);
        require(has_marker(in, i * rank_count), "iallreduce");
    }
}

static void persistent_allreduce(long rounds) {
    MPI_Allreduce_init(out, in, bytes / 8, MPI_UINT64_T, MPI_SUM, WORLD, MPI_INFO_NULL, requests);
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Start(requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
        require(has_marker(in, i * rank_count), "persistent_allreduce");
    }
    MPI_Request_free(requests);
}

/* Each block is rewritten before it is sent, and every cache line that arrives is read. */
static void alltoallv(long rounds) {
    int counts[rank_count], offsets[rank_count];
    size_t total = bytes / rank_count * rank_count;
    for (int r = 0; r < rank_count; r++) counts[r] = bytes / rank_count, offsets[r] = r * counts[r];
    for (long i = 1; i <= rounds; i++) {
        char difference = 0;
        MPI_Alltoallv(memset(out, i, total), counts, offsets, MPI_BYTE, in, counts, offsets, MPI_BYTE, WORLD);
        for (size_t offset = 0; offset < total; offset += 64) difference |= ((char *)in)[offset] ^ (char)i;
        require(!difference, "alltoallv");
    }
}

/* ---- One-sided ---- */

static void fence(long rounds) {
    MPI_Win_fence(0, window);
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Put(out, bytes, MPI_BYTE, 1 - rank, i % 2 * bytes, bytes, MPI_BYTE, window);
        MPI_Win_fence(i == rounds ? MPI_MODE_NOSUCCEED : 0, window);
        require(has_marker(get_buffer(window_memory, i % 2), i), "fence");
    }
}

/* Each rank exposes its window to the other, and writes one half of the other's. */
static void pscw(long rounds) {
    MPI_Group all_ranks, peer;
    MPI_Win_get_group(window, &all_ranks);
    MPI_Group_incl(all_ranks, 1, (int[]){1 - rank}, &peer);
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Win_post(peer, 0, window), MPI_Win_start(peer, 0, window);
        MPI_Put(out, bytes, MPI_BYTE, 1 - rank, i % 2 * bytes, bytes, MPI_BYTE, window);
        MPI_Win_complete(window), MPI_Win_wait(window);
        require(has_marker(get_buffer(window_memory, i % 2), i), "pscw");
    }
    MPI_Group_free(&peer), MPI_Group_free(&all_ranks);
}

/* Rank 0 issues WINDOW_SIZE atomic operations for each flush. */
static void many_atomics(long rounds) {
    uint64_t one = 1;
    if (rank > 0) return;
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    for (long i = 0; i < rounds; i++) {
        for (int m = 0; m < WINDOW_SIZE; m++) MPI_Fetch_and_op(&one, &in[m], MPI_UINT64_T, 1, 0, MPI_SUM, window);
        MPI_Win_flush(1, window);
        require(in[WINDOW_SIZE - 1] == in[0] + WINDOW_SIZE - 1, "many_atomics");
    }
    MPI_Win_unlock(1, window);
}

/* Rank 0 uses one buffer for all its puts. */
static void put_local(long rounds) {
    if (rank > 0) return;
    MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window);
    for (long i = 1; i <= rounds; i++) {
        write_marker(out, i);
        MPI_Put(out, bytes, MPI_BYTE, 1, i == rounds ? bytes : 0, bytes, MPI_BYTE, window);
        MPI_Win_flush_local(1, window);
    }
    MPI_Win_flush(1, window);
    MPI_Get(in, bytes, MPI_BYTE, 1, bytes, bytes, MPI_BYTE, window);
    MPI_Win_unlock(1, window);
    require(has_marker(in, rounds), "put_local");
}

/* All ranks increment a counter on rank 0, under an exclusive lock or in one shared epoch. */
static void increment_counter(long rounds, int is_exclusive) {
    uint64_t one = 1, fetched = 0, previous = 0;
    if (!is_exclusive) MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    for (long i = 0; i < rounds; i++, previous = fetched) {
        if (is_exclusive) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
        MPI_Fetch_and_op(&one, &fetched, MPI_UINT64_T, 0, 0, MPI_SUM, window);
        is_exclusive ? MPI_Win_unlock(0, window) : MPI_Win_flush(0, window);
        require(i == 0 || fetched > previous, "a contended count");
    }
    if (!is_exclusive) MPI_Win_unlock(0, window);
    MPI_Barrier(WORLD);
}

static void contended_lock(long rounds) { increment_counter(rounds, 1); }
static void contended_atomic(long rounds) { increment_counter(rounds, 0); }

static const struct {
    const char *name;
    void (*batch)(long);
    double operations_per_round;
    int buffer_count; /* local buffers of `bytes` each */
    int has_window;
} ROWS[] = {
    {"unaligned", unaligned, 2, 1, 0},
    {"any_source", any_source, 2, 1, 0},
    {"strided", strided, 2, 2, 0},
    {"among_idle", NULL, 0, 1, 0},
    {"unexpected", unexpected, WINDOW_SIZE, WINDOW_SIZE, 0},
    {"two_way", two_way, WINDOW_SIZE, WINDOW_SIZE, 0},
    {"pending", pending, PENDING / 2, PENDING / 2, 0},
    {"test_any", test_any, 2, REQUEST_COUNT, 0},
    {"sendrecv", sendrecv, 1, 1, 0},
    {"fresh_pingpong", fresh_pingpong, 2, 1, 0},
    {"fresh_stream", fresh_stream, 1, 1, 0},
    {"fresh_exchange", fresh_exchange, 1, 1, 0},
    {"fan_in", fan_in, WINDOW_SIZE, 1, 0},
    {"other_thread", other_thread, 2, 1, 0},
    {"face_rows", face_rows, 1, 128, 0},
    {"face_points", face_points, 1, 128, 0},
    {"indexed", indexed, 1, 4, 0},
    {"structs", structs, 1, 2, 0},
    {"wait_any", wait_any, REQUEST_COUNT, REQUEST_COUNT, 0},
    {"matched_probe", matched_probe, 1, 1, 0},
    {"barrier", barrier, 1, 1, 0},
    {"broadcast", broadcast, 1, 1, 0},
    {"allgather", allgather, 1, 64, 0},
    {"reduce", reduce, 1, 1, 0},
    {"allreduce", allreduce, 1, 1, 0},
    {"iallreduce", iallreduce, 1, 1, 0},
    {"persistent_allreduce", persistent_allreduce, 1, 1, 0},
    {"alltoallv", alltoallv, 1, 1, 0},
    {"fence", fence, 1, 1, 1},
    {"fence_heap", fence, 1, 1, 1},
    {"pscw", pscw, 1, 1, 1},
    {"pscw_heap", pscw, 1, 1, 1},
    {"many_atomics", many_atomics, WINDOW_SIZE, WINDOW_SIZE, 1},
    {"put_local", put_local, 1, 1, 1},
    {"contended_lock", contended_lock, 1, 1, 1},
    {"contended_atomic", contended_atomic, 1, 1, 1},
};

int main(int argc, char **argv) {
    int is_threaded = argc == 3 && !strcmp(argv[1], "other_thread"), level;
    MPI_Init_thread(&argc, &argv, is_threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &rank_count);
    for (size_t r = 0; argc == 3 && r < sizeof ROWS / sizeof *ROWS; r++) {
        if (strcmp(argv[1], ROWS[r].name)) continue;
        int has_window = ROWS[r].has_window;
        bytes = strtoul(argv[2], NULL, 10), uses_heap = 1;
        out = allocate(bytes * ROWS[r].buffer_count + 8);
        in = allocate(bytes * ROWS[r].buffer_count + 8);
        if (has_window && strstr(argv[1], "_heap"))
            MPI_Win_create(window_memory = allocate(2 * bytes), 2 * bytes, 1, MPI_INFO_NULL, WORLD, &window);
        else if (has_window) MPI_Win_allocate(2 * bytes, 1, MPI_INFO_NULL, WORLD, &window_memory, &window), *window_memory = 0;
        if (ROWS[r].batch) measure(WORLD, ROWS[r].batch, ROWS[r].operations_per_round);
        else among_idle();
        if (has_window) MPI_Win_free(&window);
        return MPI_Finalize();
    }
    fprintf(stderr, "usage: patterns ROW BYTES (see patterns.tsv)\n");
    return MPI_Abort(WORLD, 2);
}
