//! Formats values with unit prefixes.

/// Formats `value` in the largest of `units` in which it is at least 1. Each unit is 1000 times
/// the previous one.
fn format_scaled(value: f64, units: &[&str]) -> String {
    let steps =
        (1..units.len()).take_while(|&step| value >= 0.9995 * 1e3f64.powi(step as i32)).count();
    let value = value / 1e3f64.powi(steps as i32);
    let decimals = usize::from(value < 99.95) + usize::from(value < 9.995);
    format!("{value:.decimals$} {}", units[steps])
}

pub(crate) fn format_duration(nanoseconds: f64) -> String {
    format_scaled(nanoseconds, &["ns", "µs", "ms", "s"])
}

pub(crate) fn format_bandwidth(bytes_per_second: f64) -> String {
    format_scaled(bytes_per_second, &["B/s", "kB/s", "MB/s", "GB/s", "TB/s"])
}

pub(crate) fn format_rate(per_second: f64) -> String {
    format_scaled(per_second, &["/s", "k/s", "M/s"])
}

/// Formats `bytes` exactly, in the largest unit that divides it.
pub(crate) fn format_size(bytes: usize) -> String {
    let step = (bytes.trailing_zeros() as usize / 10).min(3);
    format!("{} {}", bytes >> (10 * step), ["B", "KiB", "MiB", "GiB"][step])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_have_three_digits_and_sizes_are_exact() {
        let times = [2.345, 99.96, 999.7, 1.5e6, 4e12].map(format_duration);
        assert_eq!(times, ["2.35 ns", "100 ns", "1.00 µs", "1.50 ms", "4000 s"]);
        assert_eq!(
            [1, 1025, 3 << 10, 64 << 20].map(format_size),
            ["1 B", "1025 B", "3 KiB", "64 MiB"]
        );
    }
}
