ctypedef long long i64

cpdef i64 floor_div(i64 a, i64 b)
cpdef i64 ceil_div(i64 a, i64 b)
cpdef i64 round_up(i64 a, i64 b)
cpdef i64 gcd(i64 a, i64 b)
cpdef i64 tile_start(i64 position, i64 period, i64 phase)
cpdef i64 tile_end(i64 position, i64 period, i64 phase)
