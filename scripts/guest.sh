# For the tests that need Debian's kernel under QEMU. They source this from the repository's root, fill $root, and boot.
target=${CARGO_TARGET_DIR:-$PWD/target}
tailrace=${TAILRACE:-$target/release/tailrace}
work=$target/guest
root=$work/root

if [ "$(uname -sm)" != "Linux x86_64" ] || ! apt-cache show linux-image-amd64 >/dev/null 2>&1; then
  echo "Skipping $0, which needs Debian on x86-64" >&2
  exit 0
fi
command -v qemu-system-x86_64 >/dev/null || scripts/install-packages qemu-system-x86

# Those that soft-RoCE needs, each after what it depends on.
modules="crc32_generic udp_tunnel ip6_udp_tunnel ib_core ib_uverbs rdma_rxe dummy"

# Unpacks the kernel and BusyBox without installing them.
fetch() (
  image=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image-[0-9]/ && !found++ { print $2 }')
  rm -rf "$work" && mkdir -p "$work"/{packages,modules} && cd "$work/packages" &&
    apt-get download -qq -o APT::Sandbox::User="$(id -un)" "$image" busybox-static >&2 &&
    dpkg-deb -x busybox-static_*.deb . && dpkg-deb -x linux-image-*.deb . &&
    for module in $modules; do find . -name "$module.ko*" -exec mv {} "../modules/$module.ko" \;; done &&
    mv "$(find . -type f -path '*bin/busybox')" ../busybox && mv "$(find . -type f -name 'vmlinuz*')" ../kernel &&
    rm -r ../packages
)
# The download fails if apt's lists are stale, and install-packages updates them.
[ -f "$work/kernel" ] || fetch || { scripts/install-packages qemu-system-x86 && fetch; } ||
  { echo "Could not download a kernel and busybox-static" >&2; exit 1; }

rm -rf "$root"
trap 'rm -rf "$root" "$work/initramfs"' EXIT
mkdir -p "$root"/{bin,dev,proc,sys,tmp}
cp "$work/busybox" "$root/bin/"

# Copies a program or a library to a path in the guest, with the libraries that it needs.
add() {
  install -D "$1" "$root/$2"
  ldd "$1" | { grep -o '/[^ ]*' || true; } | xargs -r cp -L --parents -t "$root"
}

# Runs standard input as a script in a machine with the given arguments of QEMU's, and fails if that does.
boot() {
  {
    echo '#!/bin/busybox sh
      /bin/busybox --install -s /bin
      trap "poweroff -f" EXIT
      set -e
      export PATH=/bin
      mount -t devtmpfs dev /dev
      mount -t proc proc /proc
      mount -t sysfs sys /sys'
    cat
    echo 'echo "All has passed"'
  } >"$root/init"
  chmod +x "$root/init"
  (cd "$root" && find . | bin/busybox cpio -o -H newc) >"$work/initramfs"
  timeout --foreground 300 qemu-system-x86_64 "$@" -accel tcg -cpu max -nodefaults -display none -serial stdio \
    -no-reboot -kernel "$work/kernel" -initrd "$work/initramfs" -append 'console=ttyS0 quiet panic=-1' </dev/null |
    tr -d '\r' | tee "$work/log" || true
  grep -q '^All has passed' "$work/log" || { echo "$0 failed, or did not end in five minutes" >&2; exit 1; }
}
