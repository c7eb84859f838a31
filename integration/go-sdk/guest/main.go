// The guest's init, on its ext4 root disk. It holds data in RAM, and answers one question on each
// connection, over TCP and over vsock.
package main

import (
	"bufio"
	"crypto/rand"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/signal"
	"strings"

	"golang.org/x/sys/unix"
)

const port = 52

var data = make([]byte, 8<<20)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	// The pattern is made here, so that it is in no file of the guest's.
	must(rand.Read(data))
	for at := 0; at < len(data); at += 64 {
		copy(data[at:], strings.ToUpper("held in the guest's ram"))
	}

	tcp := must(net.Listen("tcp4", fmt.Sprint(":", port)))
	go func() {
		for {
			serve(must(tcp.Accept()))
		}
	}()
	vsock := must(unix.Socket(unix.AF_VSOCK, unix.SOCK_STREAM, 0))
	must(0, unix.Bind(vsock, &unix.SockaddrVM{CID: unix.VMADDR_CID_ANY, Port: port}))
	must(0, unix.Listen(vsock, 8))
	go func() {
		for {
			if fd, _, err := unix.Accept(vsock); err == nil {
				serve(os.NewFile(uintptr(fd), "vsock"))
			}
		}
	}()

	// Ctrl-Alt-Del then arrives as SIGINT.
	keys := make(chan os.Signal, 1)
	signal.Notify(keys, os.Interrupt)
	must(0, unix.Reboot(unix.LINUX_REBOOT_CMD_CAD_OFF))
	<-keys
	must(0, unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART))
}

func serve(peer io.ReadWriteCloser) {
	defer peer.Close()
	question, _ := bufio.NewReader(peer).ReadString('\n')
	fmt.Fprintln(peer, answer(strings.TrimSpace(question)))
}

func answer(question string) any {
	switch question {
	case "checksum":
		return fmt.Sprintf("%x", sha256.Sum256(data))
	case "root":
		var root unix.Statfs_t
		must(0, unix.Statfs("/", &root))
		return fmt.Sprintf("%x", root.Type)
	case "reseeds":
		const readAll = 3
		text := make([]byte, 1<<18)
		must(unix.Klogctl(readAll, text))
		return strings.Count(string(text), "reseeded due to virtual machine fork")
	}
	// A file that nothing has read yet comes from the disk.
	return string(must(os.ReadFile(question)))
}
