#!/bin/sh
# Runs the job in the lab, with its three streams and a control line on virtio serial ports, or on
# the relay's FIFOs.
cd /run/lab || exit
mkdir bin
./busybox --install -s /run/lab/bin
export PATH=/run/lab/bin

if [ -p ports/control.in ]; then
    exec 3>ports/control.out 6<ports/control.in 7>ports/stdin.out 4<ports/stdin.in
else
    for name in control stdin stdout stderr; do
        until port=$(grep -lx "$name" /sys/class/virtio-ports/*/name); do
            usleep 10000
        done
        ln -s "/dev/$(basename "$(dirname "$port")")" "ports/$name.out"
    done
    exec 3<>ports/control.out 6<&3 4<>ports/stdin.out 7>&4
fi
mkfifo stdin stdout stderr image-wanted image-taken

# A port reads as ended until the other side has connected; a write waits for that.
echo started >&3
echo >&7
exec 7>&-
while read -r word; do
    [ "$word" != taken ] || echo >&5
    echo alive
done <&6 >&3 5<>image-taken &
keep=$!
exec 6<&-
while read -r label; do echo "image $label"; done <>image-wanted >&3 &
cat <&4 >stdin &
exec 4>&-

# The counts tell the other side how much output to wait for.
for name in stdout stderr; do
    sh -c "tee ports/$name.out <$name | wc -c >$name.count" &
    forwarders="$forwarders $!"
done

# Opened by a shell with no children: a SIGCHLD would interrupt the wait for a pipe's other end.
setsid sh -c 'exec <stdin >stdout 2>stderr; . ./command' 3>&-
status=$?

# Whatever the job left running would keep the streams open. It is all outside this session.
own_session=$(cut -d ' ' -f 6 "/proc/$keep/stat")
leftovers() {
    cat /proc/[0-9]*/stat 2>/dev/null |
        sed 's/ (.*) / /' |
        awk -v own="$own_session" '$5 != own && $5 != 0 && $2 != "Z" { print $1 }'
}
while pids=$(leftovers) && [ -n "$pids" ]; do
    # shellcheck disable=SC2086 # a list of numbers
    kill -KILL $pids 2>/dev/null
done
# shellcheck disable=SC2086 # a list of numbers
wait $forwarders
sync
echo "exit $status $(cat stdout.count) $(cat stderr.count)" >&3
wait "$keep"
