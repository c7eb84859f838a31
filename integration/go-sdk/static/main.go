// The only file of a container's image: it reports its terminal's size at each line of input and
// each resize, and ends with 7 at SIGTERM.
package main

import (
	"bufio"
	"fmt"
	"os"
	"os/signal"
	"syscall"
	"unsafe"
)

func report(event string) {
	var size [4]uint16
	_, _, errno := syscall.Syscall(syscall.SYS_IOCTL, 0, syscall.TIOCGWINSZ, uintptr(unsafe.Pointer(&size)))
	fmt.Printf("<%s: terminal %t, %dx%d>\n", event, errno == 0, size[0], size[1])
}

func main() {
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGWINCH)
	report("started")
	go func() {
		for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
			report(lines.Text())
		}
	}()
	for received := range signals {
		report(received.String())
		if received == syscall.SIGTERM {
			os.Exit(7)
		}
	}
}
