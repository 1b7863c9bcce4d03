// A team is sixteen work items that reduce one row together, through local memory. All work items of a group must make
// the same calls, so teams past the last row repeat it and store nothing.

#define TEAM 16
#define MAX_TEAMS 4

#define JOIN_TEAM(member, row) \
    local float4 exchange[TEAM * MAX_TEAMS]; \
    const int member = get_local_id(0), row = min((int)get_global_id(1), work.y - 1)
#define IS_SPARE_TEAM ((int)get_global_id(1) >= work.y)

// The order is that of _REDUCTIONS in lowering/reductions.py.
enum { SUM, PRODUCT, MAX, MIN };

INLINE float neutral(int reduction) {
    return reduction == SUM       ? 0.0f
           : reduction == PRODUCT ? 1.0f
           : reduction == MAX     ? -INFINITY
                                  : INFINITY;
}

INLINE float4 combine(int reduction, float4 a, float4 b) {
    return reduction == SUM       ? a + b
           : reduction == PRODUCT ? a * b
           : reduction == MAX     ? nan_max(a, b)
                                  : nan_min(a, b);
}

INLINE float across_lanes(int reduction, float4 value) {
    value = combine(reduction, value, value.zwxy);
    return combine(reduction, value, value.yxwz).x;
}

// Every member gets the result.
INLINE float4 across_team(int reduction, float4 value, local float4 *exchange) {
    local float4 *own = exchange + get_local_id(1) * TEAM;
    own[get_local_id(0)] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    value = own[0];
    for (int member = 1; member < TEAM; member++) value = combine(reduction, value, own[member]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}

#define ACROSS_ROW(reduction, value) across_lanes(reduction, across_team(reduction, value, exchange))
