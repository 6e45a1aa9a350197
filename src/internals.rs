//! Entry points for benchmarks and fuzz targets. They are no part of usher's interface.

pub mod fuzz;
pub mod scaling;
