// Drives a VM with the unmodified firecracker-go-sdk, which runs the "firecracker" on the PATH.
// Its files are in the current folder, and its arguments are the guest's MiB and then the kernel's.
package main

import (
	"bufio"
	"context"
	"fmt"
	"log"
	"net"
	"os"
	"strconv"
	"strings"
	"time"

	sdk "github.com/firecracker-microvm/firecracker-go-sdk"
	"github.com/firecracker-microvm/firecracker-go-sdk/client/models"
	"github.com/firecracker-microvm/firecracker-go-sdk/vsock"
)

// It only has to tell slow from hung.
const patience = 10 * time.Minute

var ctx = context.Background()

func check(err error) {
	if err != nil {
		log.Panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func expect(what, actual, wanted string) {
	if actual != wanted {
		log.Panicf("%s is %q, and not %q", what, actual, wanted)
	}
	log.Printf("%s is %q", what, actual)
}

func overNetwork() net.Conn {
	for start := time.Now(); ; time.Sleep(time.Second) {
		peer, err := net.Dial("tcp", "172.16.0.2:52")
		if err == nil || time.Since(start) > patience {
			return must(peer, err)
		}
	}
}

func overVsock() net.Conn {
	return must(vsock.Dial("v.sock", 52, vsock.WithRetryTimeout(patience), vsock.WithAckMsgTimeout(patience)))
}

func ask(peer net.Conn, question string) string {
	defer peer.Close()
	check(peer.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprintln(peer, question))
	return strings.TrimSpace(must(bufio.NewReader(peer).ReadString('\n')))
}

func state(vm *sdk.Machine) string {
	return *must(vm.DescribeInstanceInfo(ctx)).State
}

func boot() *sdk.Machine {
	limit := sdk.TokenBucketBuilder{}.WithBucketSize(1 << 30).WithRefillDuration(time.Second).Build()
	vm := must(sdk.NewMachine(ctx, sdk.Config{
		SocketPath:      "api.sock",
		LogFifo:         "log.fifo",
		FifoLogWriter:   os.Stdout,
		MetricsFifo:     "metrics.fifo",
		Seccomp:         sdk.SeccompConfig{Enabled: true},
		KernelImagePath: "kernel",
		InitrdPath:      "initrd",
		KernelArgs:      strings.Join(os.Args[2:], " "),
		MachineCfg:      models.MachineConfiguration{VcpuCount: sdk.Int64(2), MemSizeMib: sdk.Int64(must(strconv.ParseInt(os.Args[1], 10, 64)))},
		// The SDK puts the root last.
		Drives: sdk.DrivesBuilder{}.AddDrive("empty", false).
			WithRootDrive("root.ext4", sdk.WithReadOnly(true)).Build(),
		NetworkInterfaces: []sdk.NetworkInterface{{
			StaticConfiguration: &sdk.StaticNetworkConfiguration{HostDevName: "tap0"},
			InRateLimiter:       sdk.NewRateLimiter(limit, limit),
		}},
		VsockDevices: []sdk.VsockDevice{{ID: "v", Path: "v.sock", CID: 3}},
	}))
	check(vm.Start(ctx))
	return vm
}

func restore() *sdk.Machine {
	config := sdk.Config{SocketPath: "api.sock", Seccomp: sdk.SeccompConfig{Enabled: true}}
	vm := must(sdk.NewMachine(ctx, config, sdk.WithSnapshot("memory", "state")))
	check(vm.Start(ctx))
	expect("the restored VM", state(vm), "Paused")
	check(vm.ResumeVM(ctx))
	return vm
}

func main() {
	vm := boot()
	checksum := ask(overNetwork(), "checksum")
	expect("the checksum's length", fmt.Sprint(len(checksum)), "64")
	expect("the root's magic number", ask(overVsock(), "root"), "ef53")

	check(vm.PauseVM(ctx))
	expect("the VM", state(vm), "Paused")
	check(vm.ResumeVM(ctx))
	expect("the VM", state(vm), "Running")
	expect("the count of reseeds", ask(overVsock(), "reseeds"), "0")

	check(vm.PauseVM(ctx))
	check(vm.CreateSnapshot(ctx, "memory", "state"))
	check(vm.StopVMM())
	log.Print("stopped: ", vm.Wait(ctx))

	// The first has the Clear that boot_args gave, and the second a small one.
	for _, clear := range []string{"", "2048"} {
		check(os.Setenv("CRYPTVMM_CLEAR_PAGES", clear))
		vm := restore()
		expect("the checksum over vsock", ask(overVsock(), "checksum"), checksum)
		expect("the file over the network", ask(overNetwork(), "/unread"), "from the disk")
		expect("the count of reseeds", ask(overNetwork(), "reseeds"), "1")
		check(vm.Shutdown(ctx))
		check(vm.Wait(ctx))
	}
}
