//! The shapes of launches on a GPU. `rows.cuh` and `columns.cuh` are the kernels' side.

use candle_core::Tensor;
pub(crate) use runtime::kernel::{Argument, Grid, Kernel, Launch, THREADS};

/// The start of every kernel's source here.
pub(crate) const ROWS: &str = include_str!("rows.cuh");
/// For kernels that sum columns.
pub(crate) const COLUMNS: &str = include_str!("columns.cuh");

/// Enough blocks to fill a large GPU.
pub(crate) const FULL_GRID: usize = 512;
/// A longer row gets a whole block, and not only a warp.
const WIDEST_FOR_A_WARP: usize = 2048;

/// The elements in a pack of a tensor whose rows start at multiples of `stride`: 16 bytes, if they allow that.
pub(crate) fn lanes(like: &Tensor, stride: usize) -> usize {
    let full = 16 / like.dtype().size_in_bytes();
    if stride.is_multiple_of(full) { full } else { 1 }
}

/// For a kernel that gives each row a warp or a block. The rows are `stride` apart.
pub(crate) fn over_rows(like: &Tensor, rows: usize, stride: usize) -> Launch<'_> {
    over_rows_in_packs(like, rows, stride, lanes(like, stride))
}

/// As [`over_rows`], with `lanes` elements in a pack.
pub(crate) fn over_rows_in_packs(like: &Tensor, rows: usize, width: usize, lanes: usize) -> Launch<'_> {
    let row_threads = if width > WIDEST_FOR_A_WARP { THREADS } else { 32 };
    let blocks = rows.div_ceil(THREADS / row_threads).min(1 << 20);
    Launch::new(like, blocks).with("V", lanes).with("ROW_THREADS", row_threads)
}

/// For a kernel that gives each pack of `lanes` elements a thread.
pub(crate) fn over_packs(like: &Tensor, len: usize, lanes: usize) -> Launch<'_> {
    Launch::new(like, (len / lanes).div_ceil(THREADS).min(1 << 20)).with("V", lanes)
}

/// For a kernel whose blocks each take 32 packs of columns, and one run of rows. The runs are along y.
pub(crate) fn over_columns(like: &Tensor, rows: usize, width: usize) -> Launch<'_> {
    let lanes = lanes(like, width);
    let tiles = width.div_ceil(32 * lanes);
    let runs = FULL_GRID.div_ceil(tiles.max(1)).min(rows.div_ceil(THREADS / 32)).max(1);
    Launch::new(like, Grid { blocks: [tiles, runs, 1], threads: THREADS }).with("V", lanes)
}
