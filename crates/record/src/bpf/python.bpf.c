// Runs at each sample, after stack.bpf.c, and copies the chain of CPython frames of the sampled thread.
//
// Frames are reused within microseconds, so no later reading would do. The programs call each other in turn, since the
// verifier walks every turn of a loop; the kernel allows 33 such calls. crates/runtimes/src/python has the other side
// of each structure, and the same walk for blocked threads. It checks all that comes from here.
#include "shared.h"

static long (*const map_update_elem)(void *map, const void *key, const void *value, u64 flags) = (void *)2;

enum { FIND_PYTHON, FIND_THREAD, READ_FRAMES, COPY_CODE };

#define MAX_CANDIDATES 64
#define THREADS_PER_CALL 64
#define FRAMES_PER_CALL 48
#define CODES_PER_CALL 4
#define MAX_NEW_CODES 32
#define KNOWN_CODES 65536
#define OBJECT 256
#define STRING 512
#define TABLE (24 << 10)
// A candidate is published when its binary is mapped, some time before it can be recognised.
#define RETRIES 128
#define RETRIED_CANDIDATES 2
// Where in a thread state its neighbour and its interpreter are, and how much of it is needed.
enum { THREAD_NEXT = 8, THREAD_INTERPRETER = 16, THREAD_SIZE = 192, THREAD_MAX_SIZE = 512 };

// One interpreter at one address. The rest are offsets and sizes.
struct layout {
    u64 interpreters;
    u64 interpreter_next, threads;
    u64 thread_id, native_id, top_frame;
    u64 has_cframe, cframe_frame;
    u64 frame_size, caller, code, instruction, entry, entry_kind;
    u64 code_size, first_line, file, name, table, version;
    u64 length, text;
    // A free-threaded build runs copies of the bytecode. Their array comes just before the original; 0 if there is none.
    u64 copies, copy_index;
    // Candidates count up from 1. The slot after the last holds the latest number.
    u64 number;
};

enum { ENTRY_NONE, ENTRY_FLAG, ENTRY_SHIM };
enum { GENERATOR_OWNER = 1, FIRST_SHIM_OWNER = 3 };
// Up to 3.10, in the anchor of a frame that is not executing bytecode.
enum { PAUSED = 1 };

struct thread {
    // A thread is of a Python process if a candidate's pointers hold there. So forks need no telling.
    struct layout layout;
    u64 settled, latest, tries;
    // Its thread state, which is kept while no other has been made.
    u64 state, id, newest, newest_id;
};

enum { FRAMES = 1, CODE = 2 };
enum { MORE, WHOLE, BROKEN };

struct frame {
    // 0 for a shim.
    u64 code;
    u64 instruction, fingerprint;
    // What ties it to a native frame, or 0.
    u64 anchor;
};

struct frames {
    struct head head;
    u64 kind, interpreters, native_id, status;
    struct frame frames[FRAMES_PER_CALL];
};

struct block {
    u64 address, size;
};

// A code object and what it points to, which may be freed before the recorder could read it.
struct code {
    struct head head;
    u64 kind, fingerprint;
    struct block blocks[4];
    u8 object[OBJECT], name[STRING], file[STRING], table[TABLE];
};

// The loops keep their variables here, where the verifier does not follow their values, so that its paths merge.
struct walk {
    u32 slot;
    u64 settled, number;
    u64 interpreter, cursor, best, best_rank;
    u64 frame, cframe, first_cframe, count, code, fingerprint;
    u64 new_codes, new_code[MAX_NEW_CODES], new_fingerprint[MAX_NEW_CODES];
    u64 word, string[8];
    u8 buffer[OBJECT];
    struct thread blank;
    struct frames frames;
    struct code definition;
};

struct map candidates SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct layout), MAX_CANDIDATES + 1, 0};
struct map threads SECTION("maps") = {LRU_HASH, sizeof(u32), sizeof(struct thread), 4096, 0};
struct map walks SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct walk), 0, 0};
// By their hash, the code objects that have been copied.
struct map known SECTION("maps") = {ARRAY, sizeof(u32), sizeof(u64), KNOWN_CODES, 0};

#define LOOK_UP_STATE                                                 \
    u32 number = get_smp_processor_id();                              \
    volatile struct walk *walk = map_lookup_elem(&walks, &number);    \
    const struct sample *sample = map_lookup_elem(&samples, &number); \
    if (!walk || !sample) return 1;                                   \
    u32 tid = sample->tid;                                            \
    volatile struct thread *thread = map_lookup_elem(&threads, &tid);

// 0 if it cannot be read.
INLINE u64 read_word(volatile struct walk *walk, u64 address) {
    probe_read_user((void *)&walk->word, sizeof walk->word, address);
    return walk->word;
}

INLINE int read_object(volatile u8 *to, u64 size, u64 address) {
    return !probe_read_user((void *)to, size & (OBJECT - 1), address);
}

INLINE u64 word_at(volatile u8 *object, u64 offset) { return *(volatile u64 *)(object + (offset & (OBJECT - 8))); }
INLINE u32 half_at(volatile u8 *object, u64 offset) { return *(volatile u32 *)(object + (offset & (OBJECT - 4))); }

INLINE u64 mix(u64 hash, u64 word) {
    hash = (hash ^ word) * 0x9e3779b97f4a7c15ULL;
    return hash ^ hash >> 32;
}

// Whether the main interpreter and its newest thread point to each other. That thread is then in the buffer.
INLINE int holds(volatile struct walk *walk, volatile const struct layout *layout) {
    u64 main = read_word(walk, layout->interpreters + 8);
    if (!main) return 0;
    walk->cursor = read_word(walk, main + layout->threads);
    return read_object(walk->buffer, THREAD_SIZE, walk->cursor) && word_at(walk->buffer, THREAD_INTERPRETER) == main;
}

INLINE int adopt_candidate(volatile struct walk *walk, volatile struct thread *thread) {
    u32 slot = MAX_CANDIDATES;
    const struct layout *last = map_lookup_elem(&candidates, &slot);
    if (!last || last->number <= thread->settled) return 0;
    u64 latest = last->number, settled = walk->settled = thread->settled;
    thread->tries = latest == thread->latest ? thread->tries + 1 : 0;
    thread->latest = latest;
    if (thread->tries >= RETRIES) thread->settled = latest;
    else if (latest > settled + RETRIED_CANDIDATES) thread->settled = latest - RETRIED_CANDIDATES;
    volatile struct layout *candidate;
    walk->slot = 0;
#pragma nounroll
    for (u64 i = 0; i < MAX_CANDIDATES; i++, walk->slot++) {
        candidate = map_lookup_elem(&candidates, (void *)&walk->slot);
        if (!candidate || !candidate->interpreters) break;
        walk->number = candidate->number;
        if (walk->number > walk->settled && holds(walk, candidate)) goto found;
    }
    return 0;
found:
    *(struct layout *)&thread->layout = *(struct layout *)candidate;
    thread->state = 0;
    // The recorder clears the number while it fills a slot.
    if (candidate->number == walk->number) return 1;
    thread->layout.interpreters = 0;
    return 0;
}

// Of the thread state in the buffer. An idle thread's cframe is part of its state.
INLINE int has_frames(volatile struct walk *walk, volatile struct thread *thread, u64 state) {
    u64 top = word_at(walk->buffer, thread->layout.top_frame);
    return top && top - state >= THREAD_MAX_SIZE * thread->layout.has_cframe;
}

// From the thread state in the buffer.
INLINE void start_frames(void *context, volatile struct walk *walk, volatile struct thread *thread) {
    u64 top = has_frames(walk, thread, thread->state) ? word_at(walk->buffer, thread->layout.top_frame) : 0;
    walk->first_cframe = walk->cframe = thread->layout.has_cframe ? top : 0;
    walk->frame = walk->cframe ? read_word(walk, top + thread->layout.cframe_frame) : top;
    walk->frames.native_id = thread->layout.native_id ? word_at(walk->buffer, thread->layout.native_id) : 0;
    walk->code = walk->new_codes = 0;
    tail_call(context, &programs, READ_FRAMES);
}

// A sample is dropped unless its last program returns 1.
SECTION("perf_event") int find_python(void *context) {
    LOOK_UP_STATE
    if (!thread) {
        map_update_elem(&threads, &tid, (void *)&walk->blank, 0);
        if (!(thread = map_lookup_elem(&threads, &tid))) return 1;
    }
    if (thread->layout.interpreters && !holds(walk, &thread->layout)) thread->layout.interpreters = thread->settled = 0;
    if (!thread->layout.interpreters && !adopt_candidate(walk, thread)) return 1;

    u64 newest = walk->cursor, newest_id = word_at(walk->buffer, thread->layout.thread_id);
    u64 main = word_at(walk->buffer, THREAD_INTERPRETER);
    walk->interpreter = read_word(walk, thread->layout.interpreters);
    if (walk->interpreter == main && thread->newest == newest && thread->newest_id == newest_id &&
        thread->state && read_object(walk->buffer, THREAD_SIZE, thread->state) &&
        word_at(walk->buffer, thread->layout.thread_id) == thread->id && has_frames(walk, thread, thread->state)) {
        start_frames(context, walk, thread);
        return 1;
    }
    if (!sample->sp) return 1;
    thread->state = 0;
    thread->newest = newest;
    thread->newest_id = newest_id;
    walk->cursor = walk->best = 0;
    walk->best_rank = -1;
    tail_call(context, &programs, FIND_THREAD);
    return 1;
}

// A thread's id is the address of its pthread structure, which lies at the top of its stack. That of the main thread
// does not, but it is the first to be mapped, and so the nearest below. Where mappings lie far from the stack they may
// grow upwards, and the oldest is taken. The kernel's id helps only outside containers, and on stacks of coroutines.
SECTION("perf_event") int find_thread(void *context) {
    const u64 BY_NATIVE_ID = 16 << 20, NEAR = 1ULL << 45, BELOW = 1ULL << 60, FAR_BELOW = -2;
    LOOK_UP_STATE
    if (!thread) return 1;
#pragma nounroll
    for (int i = 0; i < THREADS_PER_CALL; i++) {
        u64 state = walk->cursor;
        if (!state || !read_object(walk->buffer, THREAD_SIZE, state)) {
            u64 interpreter = walk->interpreter;
            if (!interpreter) goto found;
            walk->cursor = read_word(walk, interpreter + thread->layout.threads);
            walk->interpreter = read_word(walk, interpreter + thread->layout.interpreter_next);
            continue;
        }
        walk->cursor = word_at(walk->buffer, THREAD_NEXT);
        walk->word = word_at(walk->buffer, thread->layout.thread_id) - sample->sp;
        if (walk->word > BY_NATIVE_ID && word_at(walk->buffer, thread->layout.native_id) == tid) walk->word = BY_NATIVE_ID;
        if (walk->word > -NEAR) walk->word = BELOW - walk->word;
        // A thread has a state in each interpreter that it has entered.
        walk->word = (s64)walk->word < 0 ? FAR_BELOW : walk->word * 2 + !has_frames(walk, thread, state);
        u64 rank = walk->word;
        if (rank < walk->best_rank || (rank == FAR_BELOW && walk->best_rank >= BELOW)) {
            walk->best_rank = rank;
            walk->best = state;
        }
    }
    tail_call(context, &programs, FIND_THREAD);
    return 1;
found:
    if (!read_object(walk->buffer, THREAD_SIZE, walk->best)) return 1;
    thread->state = walk->best;
    thread->id = word_at(walk->buffer, thread->layout.thread_id);
    start_frames(context, walk, thread);
    return 1;
}

// Of a string or bytes whose contents start at offset `text`: its address, length and hash, and both its ends.
INLINE u64 mix_string(volatile struct walk *walk, volatile const struct layout *layout, u64 hash, u64 string, u64 text) {
    u64 first = (text - layout->length) & 56;
    probe_read_user((void *)walk->string, first + 8, string + layout->length);
    hash = mix(mix(mix(mix(hash, string), walk->string[0]), walk->string[1]), walk->string[first / 8]);
    return mix(hash, read_word(walk, string + text + walk->string[0] - 8));
}

// Tells the code object in the buffer from others that have had its address.
INLINE u64 fingerprint(volatile struct walk *walk, volatile const struct layout *layout) {
    u64 hash = mix(0, half_at(walk->buffer, layout->first_line) | (u64)half_at(walk->buffer, layout->version) << 32);
    hash = mix_string(walk, layout, hash, word_at(walk->buffer, layout->name), layout->text);
    hash = mix_string(walk, layout, hash, word_at(walk->buffer, layout->file), layout->text);
    return mix_string(walk, layout, hash, word_at(walk->buffer, layout->table), layout->length + 16);
}

INLINE u64 *known_slot(const struct sample *sample, u64 code, u64 fingerprint, u64 *hash) {
    *hash = mix(mix(fingerprint, code), sample->pid);
    u32 slot = *hash % KNOWN_CODES;
    return map_lookup_elem(&known, &slot);
}

INLINE void start_record(volatile struct head *head, const struct sample *sample) {
    head->tid = sample->tid;
    head->time = sample->time;
}

// Steps to the cframe before, if that is running the next frame.
INLINE int leave_cframe(volatile struct walk *walk, volatile const struct layout *layout) {
    u64 previous = read_word(walk, walk->cframe + layout->cframe_frame + 8);
    if (read_word(walk, previous + layout->cframe_frame) != walk->frame) return 0;
    walk->cframe = previous;
    return 1;
}

SECTION("perf_event") int read_frames(void *context) {
    LOOK_UP_STATE
    if (!thread) return 1;
    volatile const struct layout *layout = &thread->layout;
    walk->count = 0;
    walk->frames.status = BROKEN;
#pragma nounroll
    for (int i = 0; i < FRAMES_PER_CALL; i++) {
        volatile struct frame *frame = &walk->frames.frames[i];
        u64 address = walk->frame;
        if (!address || !read_object(walk->buffer, layout->frame_size, address)) goto ended;
        walk->frame = word_at(walk->buffer, layout->caller);
        frame->instruction = word_at(walk->buffer, layout->instruction);
        // From 3.14 the low bits are a tag.
        frame->code = word_at(walk->buffer, layout->code) & ~3ULL;
        frame->anchor = address;
        u8 entry = walk->buffer[layout->entry & (OBJECT - 1)];
        if (layout->entry_kind == ENTRY_SHIM && entry >= FIRST_SHIM_OWNER) {
            if (walk->cframe && walk->cframe == walk->first_cframe && !leave_cframe(walk, layout)) goto broken;
            frame->code = 0;
            walk->count++;
            continue;
        } else if (layout->entry_kind == ENTRY_FLAG && entry) {
            frame->anchor = walk->cframe;
            if (!leave_cframe(walk, layout)) {
                // A generator that passes on a throw() is linked with the flag of its last run.
                if (!walk->frame || walk->buffer[(layout->entry + 1) & (OBJECT - 1)] != GENERATOR_OWNER) goto broken;
                frame->anchor = 0;
            }
        } else if (layout->entry_kind != ENTRY_NONE) {
            frame->anchor = 0;
        } else if (!entry) {
            frame->anchor |= PAUSED;
        }
        if (layout->copies) {
            u64 array = frame->code + layout->copies, index = half_at(walk->buffer, layout->copy_index);
            frame->instruction += array + 8 - read_word(walk, read_word(walk, array) + 8 + 8 * index);
        }
        if (frame->code != walk->code) {
            if (!read_object(walk->buffer, layout->code_size, frame->code)) goto broken;
            walk->code = frame->code;
            walk->fingerprint = fingerprint(walk, layout);
            u64 hash, *slot = known_slot(sample, walk->code, walk->fingerprint, &hash), count = walk->new_codes;
            if (slot && *slot != hash && count < MAX_NEW_CODES) {
                *slot = hash;
                walk->new_code[count] = walk->code;
                walk->new_fingerprint[count] = walk->fingerprint;
                walk->new_codes++;
            }
        }
        frame->fingerprint = walk->fingerprint;
        walk->count++;
    }
    walk->frames.status = MORE;
ended:
    // A cframe is linked a few instructions before it and its shim are filled in. Only a chain that leaves it is real.
    if (!walk->frame && (!walk->first_cframe || walk->cframe != walk->first_cframe)) walk->frames.status = WHOLE;
broken:
    if (walk->frames.status == BROKEN && walk->first_cframe) {
        walk->cframe = read_word(walk, walk->first_cframe + layout->cframe_frame + 8);
        walk->frame = read_word(walk, walk->cframe + layout->cframe_frame);
        walk->first_cframe = 0;
        tail_call(context, &programs, READ_FRAMES);
    }
    walk->first_cframe = 0;
    start_record(&walk->frames.head, sample);
    walk->frames.kind = FRAMES;
    walk->frames.interpreters = layout->interpreters;
    u64 count = walk->count;
    if (count > FRAMES_PER_CALL) return 1;
    int fits = output(context, &walk->frames.head, __builtin_offsetof(struct frames, frames) + count * sizeof(struct frame));
    if (fits && walk->frames.status == MORE) tail_call(context, &programs, READ_FRAMES);
    if (walk->new_codes) tail_call(context, &programs, COPY_CODE);
    return 1;
}

// One page that cannot be read fails the whole copy, and the object may end before that page.
INLINE void copy_string(volatile u8 *to, volatile struct block *block, u64 address) {
    block->address = address;
    block->size = STRING;
    if (!probe_read_user((void *)to, STRING, address)) return;
    u64 size = block->size = -address & (STRING - 1);
    if (probe_read_user((void *)to, size, address)) block->size = 0;
}

SECTION("perf_event") int copy_code(void *context) {
    LOOK_UP_STATE
    if (!thread) return 1;
    volatile const struct layout *layout = &thread->layout;
    volatile struct code *code = &walk->definition;
    start_record(&code->head, sample);
    code->kind = CODE;
#pragma nounroll
    for (int i = 0; i < CODES_PER_CALL; i++) {
        u64 index = walk->new_codes - 1;
        if (index >= MAX_NEW_CODES) return 1;
        code->blocks[0].address = walk->new_code[index];
        code->fingerprint = walk->new_fingerprint[index];
        walk->new_codes--;
        code->blocks[0].size = layout->code_size;
        read_object(code->object, layout->code_size, code->blocks[0].address);
        copy_string(code->name, &code->blocks[1], word_at(code->object, layout->name));
        copy_string(code->file, &code->blocks[2], word_at(code->object, layout->file));
        code->blocks[3].address = word_at(code->object, layout->table);
        // The bytes follow the length and the hash.
        code->blocks[3].size = read_word(walk, code->blocks[3].address + layout->length) + layout->length + 16;
        u64 size = code->blocks[3].size;
        if (size > TABLE || probe_read_user((void *)code->table, size, code->blocks[3].address)) code->blocks[3].size = 0;
        walk->word = (code->blocks[3].size + 7) & -8;
        size = walk->word;
        if (size > TABLE || !output(context, &code->head, __builtin_offsetof(struct code, table) + size)) {
            u64 hash, *slot = known_slot(sample, code->blocks[0].address, code->fingerprint, &hash);
            if (slot) *slot = 0;
        }
    }
    tail_call(context, &programs, COPY_CODE);
    return 1;
}
