#define THREADS 3
#include "check.h"
#include <pthread.h>

enum { ROUND_COUNT = 300 };
static MPI_Comm thread_comms[THREADS];
static MPI_Win win;

/* Each thread has a tag on the world, a communicator, and one rank of the window to lock. */
static void *run_thread(void *number) {
    int thread = (int)(size_t)number;
    for (long round = 0, received, sum, one = 1; round < ROUND_COUNT; round++) {
        MPI_Request requests[2];
        long sent = round * THREADS + thread;
        MPI_Irecv(&received, 1, MPI_LONG, previous, thread, WORLD, &requests[0]);
        MPI_Isend(&sent, 1, MPI_LONG, next, thread, WORLD, &requests[1]);
        MPI_Allreduce(&sent, &sum, 1, MPI_LONG, MPI_SUM, thread_comms[thread]);
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
        CHECK(received == sent && sum == size * sent);
        if (thread >= size) continue;
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, thread, 0, win);
        MPI_Fetch_and_op(&one, &received, MPI_LONG, thread, 0, MPI_SUM, win);
        MPI_Win_unlock(thread, win);
    }
    return NULL;
}

static void *cancel_request(void *request) { return MPI_Cancel(request), NULL; }

static void test_cancel_during_wait(void) {
    for (int round = 0, flag; round < ROUND_COUNT; round++) {
        MPI_Request request, copy;
        MPI_Status status;
        pthread_t thread;
        MPI_Irecv(NULL, 0, MPI_INT, previous, THREADS, WORLD, &request);
        copy = request;
        pthread_create(&thread, NULL, cancel_request, &copy);
        MPI_Wait(&request, &status);
        CHECK(!MPI_Test_cancelled(&status, &flag) && flag);
        pthread_join(thread, NULL);
    }
}

/* Checks that the other ranks of `comm` are the same thread. */
static void check_thread_and_free(MPI_Comm comm, int thread) {
    int highest;
    MPI_Allreduce(&thread, &highest, 1, MPI_INT, MPI_MAX, comm);
    CHECK(highest == thread);
    MPI_Comm_free(&comm);
}

/* All threads use the same groups and the same tag, each on its own parent. */
static void *create_communicators(void *number) {
    int thread = (int)(size_t)number;
    MPI_Comm local_comm, inter, comm;
    MPI_Group group;
    MPI_Comm_split(thread_comms[thread], rank > 0, 0, &local_comm);
    MPI_Comm_group(thread_comms[thread], &group);
    for (int round = 0; round < 20; round++) {
        MPI_Intercomm_create(local_comm, 0, thread_comms[thread], rank == 0, 0, &inter);
        MPI_Intercomm_merge(inter, rank > 0, &comm);
        check_thread_and_free(inter, thread);
        check_thread_and_free(comm, thread);
        MPI_Comm_create_group(thread_comms[thread], group, 0, &comm);
        check_thread_and_free(comm, thread);
    }
    MPI_Group_free(&group);
    MPI_Comm_free(&local_comm);
    return NULL;
}

static void test(void) {
    pthread_t threads[THREADS];
    long *counter;
    MPI_Win_allocate(sizeof *counter, 1, MPI_INFO_NULL, WORLD, &counter, &win);
    *counter = 0;
    for (int i = 0; i < THREADS; i++) MPI_Comm_dup(WORLD, &thread_comms[i]);
    /* The threads then race to be the first to lock after a fence. */
    MPI_Win_fence(0, win);
    for (size_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, run_thread, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    CHECK(rank >= THREADS || *counter == size * ROUND_COUNT);
    MPI_Win_free(&win);
    for (size_t i = 0; i < THREADS; i++) pthread_create(&threads[i], NULL, create_communicators, (void *)i);
    for (int i = 0; i < THREADS; i++) pthread_join(threads[i], NULL);
    test_cancel_during_wait();
    MPI_Barrier(WORLD);
}
