/* Compares random nested datatypes with a naive model: the type map as a list of basic elements. */
#include "check.h"

enum { SEED_COUNT = 120, MAX_ELEMENTS = 400, MAX_SPAN = 1 << 15, MAX_RANKS = 8 };

typedef struct {
    MPI_Datatype type;
    int count, is_resized, alignment, has_bounds, is_too_large;
    MPI_Aint lower, upper, offsets[MAX_ELEMENTS];
    char sizes[MAX_ELEMENTS];
} Model;

static unsigned long random_state;
static int seed, uses_only_int;
#define VERIFY(condition) ((condition) ? (void)0 : (fprintf(stderr, "seed %d\n", seed), CHECK(condition)))

static int random_below(int limit) {
    random_state = random_state * 6364136223846793005ul + 1442695040888963407ul;
    return (random_state >> 33) % limit;
}

static MPI_Aint get_extent(const Model *model) { return model->upper - model->lower; }

/* Appends one copy of `child`. Bounds that were set by resizing take precedence. */
static void append_copy(Model *model, const Model *child, MPI_Aint displacement) {
    if (child->is_too_large || model->count + child->count > MAX_ELEMENTS) model->is_too_large = 1;
    if (model->is_too_large || (!child->count && !child->is_resized)) return;
    for (int index = 0; index < child->count; index++, model->count++)
        model->offsets[model->count] = displacement + child->offsets[index], model->sizes[model->count] = child->sizes[index];
    if (child->alignment > model->alignment) model->alignment = child->alignment;
    if (child->is_resized < model->is_resized) return;
    int replaces_bounds = !model->has_bounds || child->is_resized > model->is_resized;
    if (replaces_bounds || displacement + child->lower < model->lower) model->lower = displacement + child->lower;
    if (replaces_bounds || displacement + child->upper > model->upper) model->upper = displacement + child->upper;
    model->has_bounds = 1, model->is_resized = child->is_resized;
}

static void append_block(Model *model, const Model *child, MPI_Aint displacement, int count) {
    for (int index = 0; index < count; index++) append_copy(model, child, displacement + index * get_extent(child));
}

static void set_bounds(Model *model, MPI_Aint lower, MPI_Aint extent) {
    model->lower = lower, model->upper = lower + extent, model->is_resized = model->has_bounds = 1;
}

static void compute_true_bounds(const Model *model, MPI_Aint *lower, MPI_Aint *upper) {
    *lower = *upper = model->count ? model->offsets[0] : 0;
    for (int index = 0; index < model->count; index++) {
        if (model->offsets[index] < *lower) *lower = model->offsets[index];
        if (model->offsets[index] + model->sizes[index] > *upper) *upper = model->offsets[index] + model->sizes[index];
    }
}

static int random_count(void) { return random_below(12) ? 1 + random_below(random_below(4) ? 3 : 20) : 0; }
static int random_sign(void) { return random_below(3) ? 1 : -1; }

static void generate_model(Model *model, int depth);

static void generate_array(Model *model, const Model *child, int is_distributed) {
    int sizes[2], subsizes[2], starts[2], distributions[2], arguments[2], block_lens[2], grid[2];
    int is_c_order = random_below(2), order = is_c_order ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    for (int axis = 0; axis < 2; axis++) {
        sizes[axis] = 1 + random_below(9), grid[axis] = 1 + random_below(3);
        starts[axis] = random_below(sizes[axis]), subsizes[axis] = 1 + random_below(sizes[axis] - starts[axis]);
        int is_cyclic = random_below(2);
        distributions[axis] = is_cyclic ? MPI_DISTRIBUTE_CYCLIC : MPI_DISTRIBUTE_BLOCK;
        block_lens[axis] = is_cyclic ? 1 + random_below(3) : (sizes[axis] + grid[axis] - 1) / grid[axis];
        arguments[axis] = is_cyclic ? block_lens[axis] : MPI_DISTRIBUTE_DFLT_DARG;
    }
    int process = random_below(grid[0] * grid[1]), coordinates[] = {process / grid[1], process % grid[1]};
    if (is_distributed)
        MPI_Type_create_darray(grid[0] * grid[1], process, 2, sizes, distributions, arguments, grid, order, child->type, &model->type);
    else
        MPI_Type_create_subarray(2, sizes, subsizes, starts, order, child->type, &model->type);
    for (int index = 0; index < sizes[0] * sizes[1]; index++) {
        int position[2], is_selected = 1;
        position[is_c_order] = index % sizes[is_c_order], position[!is_c_order] = index / sizes[is_c_order];
        for (int axis = 0; axis < 2; axis++)
            is_selected &= is_distributed ? position[axis] / block_lens[axis] % grid[axis] == coordinates[axis]
                                          : position[axis] >= starts[axis] && position[axis] < starts[axis] + subsizes[axis];
        if (is_selected) append_copy(model, child, index * get_extent(child));
    }
    set_bounds(model, 0, sizes[0] * sizes[1] * get_extent(child));
}

static void generate_struct(Model *model, int depth) {
    Model member;
    MPI_Datatype types[3];
    MPI_Aint displacements[3], lower, upper, member_lower, member_upper;
    int lens[3];
    for (int index = 0; index < 3; index++) {
        generate_model(&member, random_below(depth));
        compute_true_bounds(model, &lower, &upper), compute_true_bounds(&member, &member_lower, &member_upper);
        types[index] = member.type, lens[index] = random_count() % 4;
        displacements[index] = upper - member_lower + 4 * random_below(3);
        append_block(model, &member, displacements[index], lens[index]);
    }
    MPI_Type_create_struct(3, lens, displacements, types, &model->type);
    for (int index = 0; index < 3; index++) MPI_Type_free(&types[index]);
    while (!model->is_resized && get_extent(model) % model->alignment) model->upper++;
}

/* `model->type` is always a derived type, which the caller frees. */
static void generate_model(Model *model, int depth) {
    *model = (Model){.alignment = 1};
    if (depth == 0) {
        int kind = uses_only_int ? 2 : random_below(4);
        MPI_Type_dup((MPI_Datatype[]){MPI_CHAR, MPI_SHORT, MPI_INT, MPI_DOUBLE}[kind], &model->type);
        model->count = model->has_bounds = 1, model->upper = model->alignment = model->sizes[0] = 1 << kind;
        return;
    }
    int constructor = random_below(10), count = random_count(), len = random_count() % 4, sign = random_sign();
    if (constructor >= 8) {
        generate_struct(model, depth);
        return;
    }
    Model child;
    generate_model(&child, depth - 1);
    MPI_Aint extent = get_extent(&child), displacements[20];
    int stride = sign * (len + random_below(3)), lens[20], starts[20];
    switch (constructor) {
    case 0:
        MPI_Type_contiguous(count, child.type, &model->type);
        append_block(model, &child, 0, count);
        break;
    case 1:
        MPI_Type_vector(count, len, stride, child.type, &model->type);
        for (int index = 0; index < count; index++) append_block(model, &child, index * stride * extent, len);
        break;
    case 2:
        MPI_Type_create_hvector(count, len, stride * extent + 4, child.type, &model->type);
        for (int index = 0; index < count; index++) append_block(model, &child, index * (stride * extent + 4), len);
        break;
    case 3:
        for (int index = 0; index < count; index++) {
            lens[index] = random_below(3), starts[index] = sign * (3 * index + random_below(2));
            append_block(model, &child, starts[index] * extent, lens[index]);
        }
        MPI_Type_indexed(count, lens, starts, child.type, &model->type);
        break;
    case 4:
        for (int index = 0; index < count; index++)
            append_block(model, &child, displacements[index] = (index * 7 % 20 - 5) * (len * extent + 4), len);
        MPI_Type_create_hindexed_block(count, len, displacements, child.type, &model->type);
        break;
    case 5:
        append_copy(model, &child, 0);
        set_bounds(model, 4 * stride, sign * (extent + 4 * len));
        MPI_Type_create_resized(child.type, model->lower, get_extent(model), &model->type);
        break;
    default:
        generate_array(model, &child, constructor == 7);
    }
    MPI_Type_free(&child.type);
}

/* A buffer of `count` elements of `type`. Its address is `origin` bytes into an array of MAX_SPAN. */
typedef struct {
    MPI_Datatype type;
    int count, len, has_overlap, offsets[8 * MAX_ELEMENTS];
    MPI_Aint origin;
} Buffer;

static _Alignas(8) char data[MAX_SPAN], result[MAX_RANKS * MAX_SPAN], expected[MAX_RANKS * MAX_SPAN], packed[MAX_SPAN];
static int span;

static void fill_bytes(char *bytes, int source_rank) {
    for (int index = 0; index < span; index++) bytes[index] = (index * 7 + index / 61 + source_rank * 13) % 16 + 1;
}

/* Sets `destination` to zeros, plus the first `len` selected bytes of the data of `source_rank`. */
static void expect_bytes(char *destination, const Buffer *buffer, int len, int source_rank) {
    static char source[MAX_SPAN];
    fill_bytes(source, source_rank), memset(destination, 0, span);
    for (int index = 0; index < len; index++) destination[buffer->offsets[index]] = source[buffer->offsets[index]];
}

static void check_queries(const Model *model) {
    MPI_Aint lower, extent, true_lower, true_upper;
    MPI_Type_get_extent(model->type, &lower, &extent);
    VERIFY(lower == model->lower && extent == get_extent(model));
    MPI_Type_get_true_extent(model->type, &lower, &extent);
    compute_true_bounds(model, &true_lower, &true_upper);
    VERIFY(lower == true_lower && extent == true_upper - true_lower);
}

static void check_packing(const Buffer *buffer) {
    int position = 0;
    MPI_Pack(data + buffer->origin, buffer->count, buffer->type, packed, sizeof packed, &position, WORLD);
    VERIFY(position == buffer->len);
    for (int index = 0; index < buffer->len; index++) VERIFY(packed[index] == data[buffer->offsets[index]]);
    if (buffer->has_overlap) return;
    position = 0, memset(result, 0, span), expect_bytes(expected, buffer, buffer->len, rank);
    MPI_Unpack(packed, buffer->len, &position, result + buffer->origin, buffer->count, buffer->type, WORLD);
    VERIFY(!memcmp(result, expected, span));
}

static void check_messages(const Buffer *buffer, const Model *elements) {
    MPI_Status status;
    int element_count = random_below(elements->count + 1), len = 0, reported;
    memset(result, 0, span), expect_bytes(expected, buffer, buffer->len, previous);
    MPI_Bsend(data + buffer->origin, buffer->count, buffer->type, next, 0, WORLD);
    MPI_Recv(result + buffer->origin, buffer->count, buffer->type, previous, 0, WORLD, &status);
    VERIFY(!memcmp(result, expected, span));

    for (int index = 0; index < element_count; index++) len += elements->sizes[index];
    memset(result, 0, span), expect_bytes(expected, buffer, len, previous);
    MPI_Sendrecv(packed, len, MPI_PACKED, next, 0, result + buffer->origin, buffer->count, buffer->type, previous, 0, WORLD, &status);
    MPI_Get_elements(&status, buffer->type, &reported);
    VERIFY(reported == element_count && !memcmp(result, expected, span));
    MPI_Status_set_elements(&status, buffer->type, element_count);
    MPI_Get_count(&status, MPI_BYTE, &reported);
    VERIFY(reported == len);
    if (element_count == elements->count || elements->sizes[element_count] == 1) return;
    MPI_Status_set_elements(&status, MPI_BYTE, len + 1);
    MPI_Get_elements(&status, buffer->type, &reported);
    VERIFY(reported == MPI_UNDEFINED);
}

static void check_collectives(const Buffer *buffer) {
    int counts[MAX_RANKS], ones[MAX_RANKS], zeros[MAX_RANKS] = {0}, slots[MAX_RANKS], displacements[MAX_RANKS];
    MPI_Datatype types[MAX_RANKS], array_type, slot_type;
    for (int peer = 0; peer < size; peer++) {
        counts[peer] = buffer->count, ones[peer] = 1, types[peer] = buffer->type;
        slots[peer] = (peer + 1) % size, displacements[peer] = slots[peer] * span;
        expect_bytes(expected + displacements[peer], buffer, buffer->len, peer);
    }
    memset(result, 0, size * span);
    MPI_Alltoallw(data + buffer->origin, counts, zeros, types, result + buffer->origin, counts, displacements, types, WORLD);
    VERIFY(!memcmp(result, expected, size * span));
    MPI_Type_contiguous(buffer->count, buffer->type, &array_type);
    MPI_Type_create_resized(array_type, 0, span, &slot_type);
    MPI_Type_commit(&slot_type), memset(result, 0, size * span);
    MPI_Allgatherv(data + buffer->origin, buffer->count, buffer->type, result + buffer->origin, ones, slots, slot_type, WORLD);
    VERIFY(!memcmp(result, expected, size * span));
    MPI_Type_free(&array_type), MPI_Type_free(&slot_type);
}

static const Buffer *reduced_buffer;

static void add_bytes(void *input, void *inout, int *count, MPI_Datatype *type) {
    MPI_Aint lower, extent;
    MPI_Type_get_extent(*type, &lower, &extent);
    for (int element = 0; element < *count; element++)
        for (int index = 0; index < reduced_buffer->len / reduced_buffer->count; index++) {
            MPI_Aint offset = element * extent + reduced_buffer->offsets[index] - reduced_buffer->origin;
            ((char *)inout)[offset] += ((char *)input)[offset];
        }
}

/* Each byte is at most 16, so a sum of ints is the sum of their bytes. */
static void check_reduction(const Buffer *buffer, MPI_Op op) {
    reduced_buffer = buffer;
    memset(result, 0, span), memset(expected, 0, span);
    for (int peer = 0; peer < size; peer++) {
        expect_bytes(expected + span, buffer, buffer->len, peer);
        for (int index = 0; index < span; index++) expected[index] += expected[span + index];
    }
    MPI_Allreduce(data + buffer->origin, result + buffer->origin, buffer->count, buffer->type, op, WORLD);
    VERIFY(!memcmp(result, expected, span));
}

/* Only this rank accesses the window of `next`. */
static void check_window(const Buffer *buffer, MPI_Win window) {
    MPI_Datatype type = buffer->type, shifted;
    int count = buffer->count, prefix_len = 4 * random_below(buffer->len / 4 + 1);
    MPI_Type_create_hindexed(1, &count, &buffer->origin, type, &shifted);
    MPI_Type_commit(&shifted);
    memset(result, 0, 3 * span), expect_bytes(expected, buffer, buffer->len, rank);
    MPI_Accumulate(result, span, MPI_BYTE, next, 0, span, MPI_BYTE, MPI_REPLACE, window);
    MPI_Win_flush(next, window);
    MPI_Put(data + buffer->origin, count, type, next, 0, 1, shifted, window);
    MPI_Win_flush(next, window);
    MPI_Get(result, span, MPI_BYTE, next, 0, span, MPI_BYTE, window);
    MPI_Get(result + span + buffer->origin, count, type, next, 0, 1, shifted, window);
    MPI_Win_flush(next, window);
    VERIFY(!memcmp(result, expected, span) && !memcmp(result + span, expected, span));
    if (uses_only_int) {
        MPI_Accumulate(data + buffer->origin, count, type, next, 0, 1, shifted, MPI_SUM, window);
        MPI_Get_accumulate(packed, prefix_len / 4, MPI_INT, result + 2 * span + buffer->origin, count, type, next, 0, 1, shifted, MPI_SUM, window);
        MPI_Win_flush(next, window);
        MPI_Get(result, span, MPI_BYTE, next, 0, span, MPI_BYTE, window);
        MPI_Win_flush(next, window);
        for (int index = 0; index < buffer->len; index++) {
            int offset = buffer->offsets[index], is_in_prefix = index < prefix_len;
            VERIFY(result[offset] == (2 + is_in_prefix) * data[offset] && result[2 * span + offset] == 2 * is_in_prefix * data[offset]);
        }
    }
    MPI_Type_free(&shifted);
}

/* Returns 0 if the buffer exceeds the limits of the model. */
static int describe_buffer(Buffer *buffer, Model *elements, const Model *model) {
    MPI_Aint lower, upper;
    *buffer = (Buffer){.type = model->type, .count = 1 + random_below(3)}, *elements = (Model){0};
    append_block(elements, model, 0, buffer->count);
    compute_true_bounds(elements, &lower, &upper);
    if (elements->is_too_large || upper - lower + 16 > MAX_SPAN) return 0;
    buffer->origin = 4 - lower, span = (upper - lower + 16) / 8 * 8;
    memset(result, 0, span);
    for (int index = 0; index < elements->count; index++)
        for (int byte = 0; byte < elements->sizes[index]; byte++) {
            int offset = buffer->offsets[buffer->len++] = buffer->origin + elements->offsets[index] + byte;
            buffer->has_overlap |= result[offset], result[offset] = 1;
        }
    return 1;
}

static void test(void) {
    static char heap_memory[MAX_SPAN];
    static Model model, elements;
    static Buffer buffer;
    MPI_Win windows[2];
    MPI_Op user_op;
    void *address;
    int attached_size, complete_count = 0;
    CHECK(size <= MAX_RANKS);
    MPI_Op_create(add_bytes, 1, &user_op);
    MPI_Buffer_attach(MPI_BUFFER_AUTOMATIC, 0);
    MPI_Win_allocate(MAX_SPAN, 1, MPI_INFO_NULL, WORLD, &address, &windows[0]);
    MPI_Win_create(heap_memory, MAX_SPAN, 1, MPI_INFO_NULL, WORLD, &windows[1]);
    MPI_Win_lock_all(0, windows[0]), MPI_Win_lock_all(0, windows[1]);
    int seed_count = getenv("SEED_COUNT") ? atoi(getenv("SEED_COUNT")) : SEED_COUNT;
    for (seed = 0; seed < seed_count; seed++) {
        random_state = seed, uses_only_int = random_below(2);
        generate_model(&model, 1 + seed % 3);
        MPI_Type_commit(&model.type);
        if (describe_buffer(&buffer, &elements, &model)) {
            fill_bytes(data, rank);
            check_queries(&model), check_packing(&buffer);
            if (!buffer.has_overlap) {
                check_messages(&buffer, &elements), check_collectives(&buffer);
                check_reduction(&buffer, uses_only_int ? MPI_SUM : user_op);
                check_window(&buffer, windows[seed % 2]);
                complete_count += buffer.len > 0;
            }
        }
        MPI_Type_free(&model.type);
    }
    CHECK(complete_count > seed_count / 3);
    for (int index = 0; index < 2; index++) MPI_Win_unlock_all(windows[index]), MPI_Win_free(&windows[index]);
    MPI_Buffer_detach(&address, &attached_size), MPI_Op_free(&user_op);
}
