// The sums by which edgecap/view.py judges whether a view is unclear. They are whole numbers, so the host's `measure`
// gives the very same ones. That file says what each means.
#include "ptx.cuh"

struct Grid {
  int step, top, rows, columns;
};

constexpr int kThreads = 256;
constexpr int kSums = 16, kCorner = kSums - 1;
constexpr int kPatch = 4;

__device__ inline int magnitude(int value) { return value < 0 ? -value : value; }

// One thread for each cell; blockIdx.y is the frame.
extern "C" __global__ void pool(const unsigned char* pixels,  // [images][side][side][3]
                                short* cells,                 // [images][rows][columns]
                                int side, Grid grid) {
  const int cell = blockIdx.x * kThreads + threadIdx.x, count = grid.rows * grid.columns;
  if (cell >= count) return;
  const int top = grid.top + cell / grid.columns * grid.step, left = cell % grid.columns * grid.step;
  int total = 0;
  for (int y = top; y < top + grid.step; y++) {
    const unsigned char* pixel = pixels + ((1LL * blockIdx.y * side + y) * side + left) * 3;
    for (int x = 0; x < grid.step; x++, pixel += 3) total += pixel[0] + 2 * pixel[1] + pixel[2];
  }
  cells[blockIdx.y * count + cell] = total / (grid.step * grid.step);
}

// Adds the terms of the cell at `centre` to `sums`, in the order of the host's `Sums`.
__device__ inline void add_cell(const short* centre, int columns, int* sums) {
  int middle[3], across[3], bend[3];  // of the row above, this one, and the one below
  for (int i = 0; i < 3; i++) {
    const short* row = centre + (i - 1) * columns;
    middle[i] = row[0];
    across[i] = row[1] - row[-1];
    bend[i] = row[1] + row[-1] - 2 * row[0];
  }
  const int light = middle[1], x = across[1], y = middle[2] - middle[0];
  const int xx = bend[1], xy = across[2] - across[0], yy = middle[0] + middle[2] - 2 * light;
  const int terms[kCorner] = {light,   x,       y,       light * light, x * x,   x * y,   y * y,        xx * xx,
                              xx * xy, xx * yy, xy * xy, xy * yy,       yy * yy, magnitude(x),
                              magnitude(bend[0] + bend[2] - 2 * xx)};
  for (int i = 0; i < kCorner; i++) sums[i] += terms[i];
}

// Of the square of four patches whose first cell is `first`.
__device__ inline int corner(const short* first, int columns) {
  int total = 0;
  for (int y = 0; y < 2 * kPatch; y++)
    for (int x = 0; x < 2 * kPatch; x++) total += ((y < kPatch) == (x < kPatch) ? 1 : -1) * first[y * columns + x];
  return magnitude(total);
}

// One block for each frame, with [kSums][kThreads] long longs of shared memory.
extern "C" __global__ void __launch_bounds__(kThreads) measure(const short* cells,  // [images][rows][columns]
                                                               double* sums,        // [images][kSums], on the host
                                                               Grid grid) {
  const int thread = threadIdx.x, columns = grid.columns;
  cells += blockIdx.x * grid.rows * columns;

  int mine[kSums] = {};  // a thread has under 64 cells, and a term is under 2^22
  for (int i = thread; i < (grid.rows - 2) * (columns - 2); i += kThreads)
    add_cell(cells + (i / (columns - 2) + 1) * columns + i % (columns - 2) + 1, columns, mine);
  const int squares = columns / kPatch - 1;  // in a row
  for (int i = thread; i < (grid.rows / kPatch - 1) * squares; i += kThreads) {
    const int found = corner(cells + (i / squares * columns + i % squares) * kPatch, columns);
    if (found > mine[kCorner]) mine[kCorner] = found;
  }

  auto* parts = reinterpret_cast<long long(*)[kThreads]>(shared_memory());
  for (int i = 0; i < kSums; i++) parts[i][thread] = mine[i];
  for (int half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    for (int job = thread; job < kSums * half; job += kThreads) {
      long long &kept = parts[job / half][job % half], other = parts[job / half][job % half + half];
      kept = job / half != kCorner ? kept + other : kept > other ? kept : other;
    }
  }
  if (thread < kSums) sums[blockIdx.x * kSums + thread] = parts[thread][0];  // which this thread wrote last
}
