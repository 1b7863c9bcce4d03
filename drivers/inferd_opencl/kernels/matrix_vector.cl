// A fully connected layer with too few rows to occupy a GPU. A team shares the sum for one block of one row.
// The weights are those of convolution.cl.

#include "layer.cl"
#include "team.cl"

kernel void multiply_vector(LAUNCH, SOURCE_ROWS(input), SOURCE weights, int slices, EPILOGUE) {
    JOIN_TEAM(member, item);
    const int blocks = (channels + 7) / 8;
    const int row = item / blocks;
    const int block = item - row * blocks;
    float8 sum = 0.0f;
    for (int slice = member; slice < slices; slice += TEAM) {
        const Tile tile = load_tile(weights, block * slices + slice);
        sum = add_products(sum, LOAD_FACTORS(input, SLICE_IN(input, row, slice)), tile);
    }
    sum.lo = across_team(SUM, sum.lo, exchange);
    sum.hi = across_team(SUM, sum.hi, exchange);
    if (member == 0 && !IS_SPARE_TEAM) APPLY_BLOCK_EPILOGUE(sum, row, block);
}
