/// Draws `count` of the keys below `keys`: Zipf 0.99, with the ranks scattered.
pub fn keys(keys: u64, count: usize, seed: u64) -> Vec<u64> {
    let weights = (1..=keys).map(|rank| (rank as f64).powf(-0.99));
    let cumulative: Vec<f64> =
        weights.scan(0.0, |sum, weight| Some(std::mem::replace(sum, *sum + weight) + weight)).collect();
    let mut random = fastrand::Rng::with_seed(seed);
    let rank = |_| {
        let point = random.f64() * cumulative[cumulative.len() - 1];
        cumulative.partition_point(|sum| *sum < point) as u64
    };
    (0..count).map(rank).map(|rank| rank * 7919 % keys).collect()
}
