//! Bounds on what one export may cost.

/// The search holds a descriptor and a stack frame for each level.
pub const MAX_DEPTH: usize = 32;
/// Leaves room for the destination's own path within the kernel's 4,096.
pub const MAX_PATH_BYTES: usize = 1024;

#[derive(clap::Args)]
pub struct Limits {
    /// The largest file, in bytes or with K, M, G or T (powers of 1,024)
    #[arg(long, default_value = "100M", value_name = "SIZE", value_parser = parse_size)]
    pub max_file_size: u64,
    /// The most that all the files may add up to
    #[arg(long, default_value = "1G", value_name = "SIZE", value_parser = parse_size)]
    pub max_total_size: u64,
    /// The most files to copy
    #[arg(long, default_value_t = 1000, value_name = "COUNT")]
    pub max_files: usize,
    /// The most names to look at, expected or not
    #[arg(long, default_value_t = 200_000, value_name = "COUNT")]
    pub max_entries: usize,
}

fn parse_size(text: &str) -> Result<u64, &'static str> {
    const HINT: &str = "write a size such as 4096, 512K, 100M or 2G";
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let power = match unit.to_ascii_uppercase().as_str() {
        "" | "B" => 0,
        "K" | "KIB" => 1,
        "M" | "MIB" => 2,
        "G" | "GIB" => 3,
        "T" | "TIB" => 4,
        _ => return Err(HINT),
    };
    digits.parse::<u64>().ok().and_then(|count| count.checked_mul(1024_u64.pow(power))).ok_or(HINT)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_units_and_nothing_doubtful() {
        assert_eq!(["0", "7B", "2k", "3MiB", "1G"].map(parse_size), [0, 7, 2048, 3 << 20, 1 << 30].map(Ok));
        for wrong in ["", "M", "-1", "1.5G", "1MB", "1 K", "99999999999T"] {
            assert!(parse_size(wrong).is_err(), "{wrong}");
        }
    }
}
