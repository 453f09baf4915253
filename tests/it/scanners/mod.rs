//! The text scanners on seeded mutations of valid records. `fuzz/` runs the same checks for longer.

mod agreement;

use fastrand::Rng;

use crate::support::seeds;

#[test]
fn scanners_agree_with_the_libraries() {
    let samples = [
        "{\"a\": \"x\\n\\ud842\\udfb7é\", \"b\": -1.5e3,\n\"c\": [{\"d\": null},\n{\"e\": \"} {\"}], \"f\": true}",
        "a,\"b\"\"c\",\r\n\"d\ne\", f ,é\n",
    ];
    let (pieces, mut valid) = (["\"", "\\", "{", "}", "[", "]", ",", ":", " ", "\n", "\r", "é", "1", ""], 0);
    for seed in seeds(20_000) {
        let mut rng = Rng::with_seed(seed);
        let mut letters: Vec<_> = rng.choice(samples).unwrap().split_inclusive(|_| true).collect();
        for _ in 0..rng.u8(..4) {
            let at = rng.usize(..letters.len());
            letters.splice(at..at + rng.usize(..2), rng.choice(pieces));
        }
        valid += usize::from(agreement::check_json(&letters.concat()));
        agreement::check_csv(&letters.concat());
    }
    assert!(valid > 0);
}
