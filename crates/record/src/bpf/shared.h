// What the programs have in common. They need Linux 5.5, and no other header, BTF or kernel symbol.

typedef unsigned char u8;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long s64;

#define SECTION(name) __attribute__((section(name), used))
#define INLINE static inline __attribute__((always_inline))

static void *(*const map_lookup_elem)(void *map, const void *key) = (void *)1;
static u32 (*const get_smp_processor_id)(void) = (void *)8;
static long (*const tail_call)(void *context, void *map, u32 index) = (void *)12;
static long (*const perf_event_output)(void *context, void *map, u64 index, void *data, u64 size) = (void *)25;
static long (*const probe_read_user)(void *to, u32 size, u64 from) = (void *)112;

enum { ARRAY = 2, PROG_ARRAY = 3, PERF_EVENT_ARRAY = 4, LRU_HASH = 9 };

#define PAGE 4096ULL

// The sample that a CPU is taking.
struct sample {
    u64 tid, pid;
    // It tells one sample's records from another's.
    u64 time;
    // The user's, or 0.
    u64 sp;
};

// Every record starts with this.
struct head {
    // The kernel puts the record's length in place of this word.
    u32 length;
    u32 tid;
    u64 time;
    // Of the stack memory that follows, or 0 for a runtime's capture.
    u64 address;
};

struct map {
    u32 type, key_size, value_size, max_entries, flags;
};

// The loader gives a map of no size one entry for each CPU.
struct map samples SECTION("maps") = {ARRAY, sizeof(u32), sizeof(struct sample), 0, 0};
struct map outputs SECTION("maps") = {PERF_EVENT_ARRAY, sizeof(u32), sizeof(u32), 0, 0};
// The records that found no room, which the kernel counts among the ring's lost ones.
struct map refused SECTION("maps") = {ARRAY, sizeof(u32), sizeof(u64), 0, 0};
// The programs of python.bpf.c and then those of stack.bpf.c. The former are missing until a Python is seen.
struct map programs SECTION("maps") = {PROG_ARRAY, sizeof(u32), sizeof(u32), 7, 0};

// Writes `size` bytes from `head` on into the sample's ring, and returns whether they fit.
INLINE int output(void *context, volatile struct head *head, u64 size) {
    u32 number = get_smp_processor_id();
    if (!perf_event_output(context, &outputs, number, (void *)&head->tid, size - sizeof head->length)) return 1;
    u64 *count = map_lookup_elem(&refused, &number);
    if (count) ++*count;
    return 0;
}

// The helpers that read memory are open only to programs under a licence that is compatible with the GPL.
char program_license[] SECTION("license") = "Dual MIT/GPL";
