# shellcheck shell=bash
# Runs commands in a throwaway machine under QEMU, with no disk and no network. For scripts to source.

fail() { echo "scripts/${0##*/}: $*" >&2; exit 1; }

# need_tools PACKAGES TOOL...
need_tools() {
    local tool
    for tool in "${@:2}"; do
        command -v "$tool" > /dev/null || fail "$tool is missing: apt-get install $1"
    done
}

# fetch_kernel SUITE ARCH DIR: unpacks Debian's cloud kernel and busybox into DIR, unless they are there.
fetch_kernel() {
    [ ! -d "$3/boot" ] || return 0
    rm -rf "$3" "$3.part"
    scripts/unpack-debs "$1" "$2" "$3.part" --with-dependencies "linux-image-cloud-$2" busybox-static
    mv "$3.part" "$3"
}

# new_guest RUN DEBIAN: starts the guest's files in RUN/root, with the busybox that fetch_kernel put in DEBIAN.
new_guest() {
    local root=$1/root
    rm -rf "$1"
    (umask 022; mkdir -p "$root"/{bin,lib,etc,dev,proc,sys,tmp,out})
    chmod 1777 "$root/tmp"
    install "$(find "$2" -path '*/bin/busybox' -type f -print -quit)" "$root/bin/"
    printf '%s\n' root:x:0:0::/tmp:/bin/sh nobody:x:65534:65534::/tmp:/bin/sh > "$root/etc/passwd"
}

# run_guest RUN DEBIAN CONSOLE QEMU...: boots, and runs the shell commands on stdin in /out. Prints their output, fails
# if one of them does, and brings what they leave in /out to RUN/root.
run_guest() {
    local run=$1 root=$1/root kernel=("$2"/boot/vmlinuz-*)
    cat > "$root/commands.sh"
    # The results leave through the console, in base64, for which not every busybox has a command of that name.
    cat > "$root/init" <<'INIT'
#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
cd /out
export HOME=/out PATH=/bin
(
    set -e
    sh -e /commands.sh
    echo RESULTS-BEGIN
    tar cz . | uuencode -m -
    echo RESULTS-END
) 2>&1 | cat
poweroff -f
INIT
    chmod +x "$root/init"
    chmod -R a+rX "$root"
    (cd "$root" && find . | cpio --quiet -o -H newc --owner 0:0) > "$run/initramfs"

    timeout --foreground 900 "${@:4}" -m 1024 -nic none -no-reboot -display none -monitor none -serial "file:$run/console" \
        -initrd "$run/initramfs" -kernel "${kernel[0]}" -append "console=$3 quiet panic=-1" || true

    tr -d '\r' < "$run/console" > "$run/log"
    sed '/^RESULTS-BEGIN$/,$d' "$run/log"
    grep -qx RESULTS-END "$run/log" || fail "a command in the guest failed, or the guest did not finish"
    sed -n '/^RESULTS-BEGIN$/,/^RESULTS-END$/p' "$run/log" | grep -E '^[A-Za-z0-9+/]+=*$' | base64 -d | tar xz -C "$root"
}
