fn main() {
    // The binary embeds the charts, and cargo cannot tell by itself when one gains a file.
    println!("cargo::rerun-if-changed=deploy/charts");
}
