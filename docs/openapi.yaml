openapi: 3.0.3
info:
  title: cryptvmm
  version: 1.12.0
  description: >-
    HTTP/1.1 on a Unix socket. The version is that of the Firecracker API which this follows.
    `x-when` says when an operation is accepted: `fresh` is before the machine has been described.
    In a request, a null is the same as no field. A property marked `x-lacking` is of a feature
    that cryptvmm lacks, and takes only the value that asks for nothing.
servers:
  - url: http://localhost
paths:
  /:
    get:
      operationId: describeInstance
      summary: The VM's name and state. A locked VM is Paused
      x-when: always
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/InstanceInfo"}}}}
        "400": {$ref: "#/components/responses/Refused"}
  /actions:
    put:
      operationId: createSyncAction
      summary: InstanceStart before the boot; SendCtrlAltDel or FlushMetrics after it
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Action"}
            example: {"action_type": "FlushMetrics"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /balloon:
    get:
      operationId: describeBalloonConfig
      summary: The balloon's settings, if there is one
      x-when: always
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/Balloon"}}}}
        "400": {$ref: "#/components/responses/Refused"}
    put:
      operationId: putBalloon
      summary: Adds or replaces the balloon
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Balloon"}
            example: {"amount_mib": 0, "deflate_on_oom": true, "stats_polling_interval_s": 5}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchBalloon
      summary: Sets the balloon's target
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/BalloonUpdate"}
            example: {"amount_mib": 16}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /balloon/statistics:
    get:
      operationId: describeBalloonStats
      summary: The balloon's size and the guest's last report
      x-when: after boot
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/BalloonStats"}}}}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchBalloonStatsInterval
      summary: Changes the interval, but not to or from 0
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/BalloonStatsUpdate"}
            example: {"stats_polling_interval_s": 1}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /boot-source:
    put:
      operationId: putGuestBootSource
      summary: Sets the kernel
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/BootSource"}
            example: {"kernel_image_path": "vmlinux", "boot_args": "console=ttyS0 reboot=k panic=1 cryptvmm.clear_pages=2048"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /clear:
    get:
      operationId: describeClear
      summary: The counters of the encrypted memory
      x-when: after boot
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/ClearStatus"}}}}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: resizeClear
      summary: Resizes Clear, and replies once the new bound holds
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ClearUpdate"}
            example: {"pages": 512}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /clear/actions:
    put:
      operationId: createClearAction
      summary: Seals, rekeys, locks, unlocks, pings or wipes
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ClearAction"}
            example: {"action_type": "Seal"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /clear/advice:
    put:
      operationId: adviseClear
      summary: Watches the guest for a time, and predicts what each size of Clear would cost it
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ClearWatch"}
            example: {"milliseconds": 500}
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/ClearAdvice"}}}}
        "400": {$ref: "#/components/responses/Refused"}
  /clear/lock:
    get:
      operationId: describeLock
      summary: The wrapped key of the lock
      x-when: locked
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/Lock"}}}}
        "400": {$ref: "#/components/responses/Refused"}
  /clear/recipients:
    put:
      operationId: putRecipients
      summary: Gives the host's recipients to one that has none of its own. Only root may, as `cryptvmm setup` does
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              description: As in /etc/cryptvmm/recipients.json
              required: [operators, for_locks, for_storage]
              properties:
                operators: {type: array, items: {type: string}}
                for_locks: {type: string}
                for_storage: {type: string}
            example: {"operators": [], "for_locks": "age1gha4n2q40jk323cudmmzedkj02ljanfg28rxxay75zx9r3zh4s7qlag8w5", "for_storage": "age1th030uk6t5k3hwuxmuzfyjqerj20k2nkdkya0hwzzmqlwj3wlpzqzww72v"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /drives/{drive_id}:
    parameters:
      - {name: drive_id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}, example: root}
    put:
      operationId: putGuestDriveByID
      summary: Adds or replaces a drive
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Drive"}
            example: {"drive_id": "root", "path_on_host": "root.ext4", "is_root_device": true, "is_read_only": true}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchGuestDriveByID
      summary: Swaps a drive's file, or changes its limits
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/PartialDrive"}
            example: {"drive_id": "root", "path_on_host": "root.ext4", "rate_limiter": {"bandwidth": {"size": 10485760, "refill_time": 1000}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /entropy:
    put:
      operationId: putEntropyDevice
      summary: Adds or replaces the entropy device
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Entropy"}
            example: {"rate_limiter": {"bandwidth": {"size": 10485760, "refill_time": 1000}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /logger:
    put:
      operationId: putLogger
      summary: Changes the settings of the log that are given
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Logger"}
            example: {"log_path": "vm.log", "level": "Info"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /machine-config:
    get:
      operationId: getMachineConfiguration
      summary: The guest's size
      x-when: always
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/MachineConfiguration"}}}}
        "400": {$ref: "#/components/responses/Refused"}
    put:
      operationId: putMachineConfiguration
      summary: Sets the guest's size
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/MachineConfiguration"}
            example: {"vcpu_count": 2, "mem_size_mib": 256}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchMachineConfiguration
      summary: Changes the fields that are given
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/PartialMachineConfiguration"}
            example: {"smt": true}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /metrics:
    get:
      operationId: getMetrics
      summary: The counters, as Prometheus text
      x-when: always
      responses:
        "200": {description: Done, content: {text/plain: {schema: {type: string}}}}
        "400": {$ref: "#/components/responses/Refused"}
    put:
      operationId: putMetrics
      summary: Names a file or FIFO for a line of JSON each minute. It is accepted once
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Metrics"}
            example: {"metrics_path": "metrics.json"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /mmds:
    get:
      operationId: getMmds
      summary: The metadata, or an empty object
      x-when: unlocked
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/MmdsContents"}}}}
        "400": {$ref: "#/components/responses/Refused"}
    put:
      operationId: putMmds
      summary: Replaces the metadata
      x-when: unlocked
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/MmdsContents"}
            example: {"latest": {"meta-data": {"hostname": "a"}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchMmds
      summary: Changes the metadata by a JSON merge patch, in which a null removes a field
      x-when: unlocked
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/MmdsContents"}
            example: {"latest": {"user-data": "b"}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /mmds/config:
    put:
      operationId: putMmdsConfig
      summary: Says where the guest finds the metadata
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/MmdsConfig"}
            example: {"version": "V2", "network_interfaces": ["eth0"], "ipv4_address": "169.254.77.7"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /network-interfaces/{iface_id}:
    parameters:
      - {name: iface_id, in: path, required: true, schema: {$ref: "#/components/schemas/Id"}, example: eth0}
    put:
      operationId: putGuestNetworkInterfaceByID
      summary: Adds or replaces a network interface
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/NetworkInterface"}
            example: {"iface_id": "eth0", "host_dev_name": "tap0", "guest_mac": "06:00:ac:10:00:02"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
    patch:
      operationId: patchGuestNetworkInterfaceByID
      summary: Changes the token buckets that are given
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/PartialNetworkInterface"}
            example: {"iface_id": "eth0", "rx_rate_limiter": {"bandwidth": {"size": 10485760, "refill_time": 1000}}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /snapshot/create:
    put:
      operationId: createSnapshot
      summary: Saves the VM, encrypted to its recipients
      x-when: paused
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SnapshotCreate"}
            example: {"snapshot_path": "vm.state", "mem_file_path": "vm.memory"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /snapshot/save:
    put:
      operationId: saveSnapshot
      summary: Saves the VM in one file, which replaces only a snapshot. Not in Firecracker
      x-when: paused
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [path], additionalProperties: false, properties: {path: {type: string}}}
            example: {"path": "vm.snapshot"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /snapshot/backup:
    put:
      operationId: backUp
      summary: Saves the VM and copies of its disks in a new folder. A VM that runs is paused only for the snapshot. Not in Firecracker
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [path], additionalProperties: false, properties: {path: {type: string}}}
            example: {"path": "vm.backup"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /disks/grow:
    put:
      operationId: growDisk
      summary: If the VM has the file with this device and inode, makes it that long and tells the guest. Not in Firecracker
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {type: object, required: [device, inode, file_bytes], additionalProperties: false, properties: {device: {$ref: "#/components/schemas/Count"}, inode: {$ref: "#/components/schemas/Count"}, file_bytes: {$ref: "#/components/schemas/Count"}}}
            example: {"device": 2049, "inode": 12, "file_bytes": 1073741824}
      responses:
        "200":
          description: Whether it has that file
          content:
            application/json:
              schema: {type: object, required: [found], properties: {found: {type: boolean}}}
        "400": {$ref: "#/components/responses/Refused"}
  /snapshot/progress:
    get:
      operationId: getSnapshotProgress
      summary: How much of the memory a snapshot has been through, or then of the disks a backup; zeros if none is being saved. Not in Firecracker
      x-when: after boot
      responses:
        "200":
          description: The two sizes
          content:
            application/json:
              schema: {type: object, required: [saved_bytes, total_bytes], properties: {saved_bytes: {$ref: "#/components/schemas/Count"}, total_bytes: {$ref: "#/components/schemas/Count"}}}
        "400": {$ref: "#/components/responses/Refused"}
  /snapshot/load:
    put:
      operationId: loadSnapshot
      summary: Restores a VM, with the process's identity
      x-when: fresh
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/SnapshotLoad"}
            example: {"snapshot_path": "vm.state", "mem_backend": {"backend_type": "File", "backend_path": "vm.memory"}, "resume_vm": true, "drive_overrides": [{"drive_id": "root", "path_on_host": "root.ext4"}], "network_overrides": [{"iface_id": "eth0", "host_dev_name": "tap1"}], "vsock_override": {"uds_path": "clone.vsock"}}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /version:
    get:
      operationId: getFirecrackerVersion
      summary: The version of the API
      x-when: always
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/Version"}}}}
        "400": {$ref: "#/components/responses/Refused"}
  /vm:
    patch:
      operationId: patchVm
      summary: Pauses or resumes
      x-when: after boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Vm"}
            example: {"state": "Paused"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
  /vm/config:
    get:
      operationId: getExportVmConfig
      summary: The VM as a configuration file
      x-when: always
      responses:
        "200": {description: Done, content: {application/json: {schema: {$ref: "#/components/schemas/FullVmConfiguration"}}}}
        "400": {$ref: "#/components/responses/Refused"}
  /vsock:
    put:
      operationId: putGuestVsock
      summary: Adds or replaces the vsock device
      x-when: before boot
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/Vsock"}
            example: {"guest_cid": 3, "uds_path": "vm.vsock"}
      responses:
        "204": {$ref: "#/components/responses/Done"}
        "400": {$ref: "#/components/responses/Refused"}
components:
  responses:
    Done: {description: Done}
    Refused:
      description: Refused. The VM is unchanged
      content: {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
  schemas:
    Id: {type: string, description: "For a PUT, letters, digits and '_'. In a configuration file, any text"}
    Count: {type: integer, format: int64, minimum: 0}
    Action:
      type: object
      required: [action_type]
      properties:
        action_type: {type: string, enum: [FlushMetrics, InstanceStart, SendCtrlAltDel]}
    Balloon:
      type: object
      required: [amount_mib, deflate_on_oom]
      properties:
        amount_mib: {$ref: "#/components/schemas/Count"}
        deflate_on_oom: {type: boolean}
        stats_polling_interval_s: {type: integer, minimum: 0, maximum: 65535, default: 0}
        free_page_reporting: {type: boolean, default: true}
        free_page_hinting: {type: boolean, enum: [false], x-lacking: true}
    BalloonStats:
      type: object
      required: [target_pages, actual_pages, target_mib, actual_mib]
      properties:
        target_pages: {$ref: "#/components/schemas/Count"}
        actual_pages: {$ref: "#/components/schemas/Count"}
        target_mib: {$ref: "#/components/schemas/Count"}
        actual_mib: {$ref: "#/components/schemas/Count"}
        swap_in: {$ref: "#/components/schemas/Count"}
        swap_out: {$ref: "#/components/schemas/Count"}
        major_faults: {$ref: "#/components/schemas/Count"}
        minor_faults: {$ref: "#/components/schemas/Count"}
        free_memory: {$ref: "#/components/schemas/Count"}
        total_memory: {$ref: "#/components/schemas/Count"}
        available_memory: {$ref: "#/components/schemas/Count"}
        disk_caches: {$ref: "#/components/schemas/Count"}
        hugetlb_allocations: {$ref: "#/components/schemas/Count"}
        hugetlb_failures: {$ref: "#/components/schemas/Count"}
    BalloonStatsUpdate:
      type: object
      required: [stats_polling_interval_s]
      properties:
        stats_polling_interval_s: {type: integer, minimum: 0, maximum: 65535}
    BalloonUpdate:
      type: object
      required: [amount_mib]
      properties:
        amount_mib: {$ref: "#/components/schemas/Count"}
    BootSource:
      type: object
      required: [kernel_image_path]
      properties:
        kernel_image_path: {type: string}
        initrd_path: {type: string, nullable: true}
        boot_args: {type: string, nullable: true, description: "Its cryptvmm.* words are settings, which the guest does not see"}
    ClearAction:
      type: object
      required: [action_type]
      properties:
        action_type: {type: string, enum: [Seal, Rekey, Lock, Unlock, Ping, Wipe]}
        key: {type: string, description: "For Unlock: the decrypted wrapped_key"}
    ClearAdvice:
      type: object
      required: [pages, recommended, pages_seen, still_growing, milliseconds, sizes]
      properties:
        pages: {$ref: "#/components/schemas/Count"}
        recommended: {$ref: "#/components/schemas/Count"}
        pages_seen: {$ref: "#/components/schemas/Count"}
        still_growing: {type: boolean}
        milliseconds: {$ref: "#/components/schemas/Count"}
        sizes: {type: array, items: {$ref: "#/components/schemas/ClearForecast"}}
    ClearForecast:
      type: object
      required: [pages, faults_per_second, time_lost]
      properties:
        pages: {$ref: "#/components/schemas/Count"}
        faults_per_second: {type: number}
        time_lost: {type: number, minimum: 0, maximum: 1}
    ClearStatus:
      type: object
      required: [pages, resident, peak, least_pages, most_pages, crypt, public, faults, evictions, prefetched, prefetch_hits, fault_nanoseconds, bounced, hits_seen, metadata_bytes, warm_keys, exposed, rekeys, key_root, can_lock, locked]
      properties:
        pages: {$ref: "#/components/schemas/Count"}
        resident: {$ref: "#/components/schemas/Count"}
        peak: {$ref: "#/components/schemas/Count"}
        least_pages: {$ref: "#/components/schemas/Count"}
        most_pages: {$ref: "#/components/schemas/Count"}
        crypt: {$ref: "#/components/schemas/Count"}
        public: {$ref: "#/components/schemas/Count"}
        faults: {$ref: "#/components/schemas/Count"}
        evictions: {$ref: "#/components/schemas/Count"}
        prefetched: {$ref: "#/components/schemas/Count"}
        prefetch_hits: {$ref: "#/components/schemas/Count"}
        fault_nanoseconds: {$ref: "#/components/schemas/Count"}
        bounced: {$ref: "#/components/schemas/Count"}
        hits_seen: {$ref: "#/components/schemas/Count"}
        metadata_bytes: {$ref: "#/components/schemas/Count"}
        warm_keys: {$ref: "#/components/schemas/Count"}
        exposed: {$ref: "#/components/schemas/Count"}
        disk_keys: {$ref: "#/components/schemas/Count"}
        exposed_disk_keys: {$ref: "#/components/schemas/Count"}
        disk_key_file: {type: boolean}
        plaintext_folders: {type: array, items: {type: string}}
        rekeys: {$ref: "#/components/schemas/Count"}
        key_root: {type: string, enum: [memory, tpm, cpu]}
        custody:
          type: object
          additionalProperties: false
          required: [wiped_by, held_in_place]
          properties:
            wiped_by: {type: string, enum: [module, wiper, nobody]}
            held_in_place: {type: boolean}
        can_lock: {type: boolean}
        locked: {type: boolean}
        stuck_thread: {type: boolean}
        # Only under cryptvmm exec.
        resident_total: {$ref: "#/components/schemas/Count"}
        unprotected: {$ref: "#/components/schemas/Count"}
        processes: {type: array, items: {$ref: "#/components/schemas/ProcessStatus"}}
        errors: {type: array, items: {type: string}}
    ProcessStatus:
      type: object
      required: [pid, command, resident, unprotected, why]
      properties:
        pid: {$ref: "#/components/schemas/Count"}
        command: {type: string}
        resident: {$ref: "#/components/schemas/Count"}
        unprotected: {$ref: "#/components/schemas/Count"}
        why: {type: string}
        trouble: {type: string}
    ClearUpdate:
      type: object
      required: [pages]
      properties:
        pages: {type: integer, format: int64, minimum: 128}
        most_pages: {type: integer, format: int64, minimum: 128, description: Lets Clear follow the work from pages up to this size}
    ClearWatch:
      type: object
      required: [milliseconds]
      properties:
        milliseconds: {type: integer, minimum: 10, maximum: 600000}
    Drive:
      type: object
      required: [drive_id, path_on_host, is_root_device]
      properties:
        drive_id: {$ref: "#/components/schemas/Id"}
        path_on_host: {type: string}
        is_root_device: {type: boolean}
        is_read_only: {type: boolean, default: false}
        partuuid: {type: string, nullable: true}
        cache_type: {type: string, enum: [Unsafe, Writeback], default: Unsafe}
        io_engine: {type: string, enum: [Sync, Async], default: Sync}
        rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
    DriveOverride:
      type: object
      required: [drive_id, path_on_host]
      properties:
        drive_id: {$ref: "#/components/schemas/Id"}
        path_on_host: {type: string}
    Entropy:
      type: object
      properties:
        rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
    Error:
      type: object
      required: [fault_message]
      properties:
        fault_message: {type: string}
    FullVmConfiguration:
      type: object
      properties:
        boot-source: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/BootSource"}]}
        machine-config: {$ref: "#/components/schemas/MachineConfiguration"}
        drives: {type: array, items: {$ref: "#/components/schemas/Drive"}}
        network-interfaces: {type: array, items: {$ref: "#/components/schemas/NetworkInterface"}}
        vsock: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/Vsock"}]}
        entropy: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/Entropy"}]}
        balloon: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/Balloon"}]}
        mmds-config: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/MmdsConfig"}]}
        logger: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/Logger"}]}
        metrics: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/Metrics"}]}
    InstanceInfo:
      type: object
      required: [app_name, id, state, vmm_version]
      properties:
        app_name: {type: string}
        id: {type: string}
        state: {type: string, enum: [Not started, Running, Paused]}
        vmm_version: {type: string}
    Lock:
      type: object
      required: [wrapped_key]
      properties:
        wrapped_key: {type: string, description: An armoured age file}
    Logger:
      type: object
      properties:
        log_path: {type: string, nullable: true}
        level: {type: string, nullable: true, description: "Off, Error, Warning, Info, Debug or Trace, in any case"}
        show_level: {type: boolean, nullable: true}
        show_log_origin: {type: boolean, nullable: true}
        module: {type: string, nullable: true}
    MachineConfiguration:
      type: object
      required: [vcpu_count, mem_size_mib]
      properties:
        vcpu_count: {type: integer, minimum: 1, maximum: 32}
        mem_size_mib: {type: integer, minimum: 2, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean, description: "Only given back: there are no diff snapshots"}
        huge_pages: {type: string, enum: [None], x-lacking: true}
        cpu_template: {type: string, enum: [None], x-lacking: true}
    MemoryBackend:
      type: object
      required: [backend_path]
      properties:
        backend_path: {type: string}
        backend_type: {type: string, enum: [File], x-lacking: true}
    Metrics:
      type: object
      required: [metrics_path]
      properties:
        metrics_path: {type: string}
    MmdsConfig:
      type: object
      properties:
        network_interfaces: {type: array, minItems: 1, items: {$ref: "#/components/schemas/Id"}, description: It must be given}
        version: {type: string, enum: [V1, V2], default: V1}
        ipv4_address: {type: string, default: 169.254.169.254, description: From 169.254.1.0 to 169.254.254.255}
        imds_compat: {type: boolean, enum: [false], x-lacking: true}
    MmdsContents: {type: object, additionalProperties: true}
    NetworkInterface:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {$ref: "#/components/schemas/Id"}
        host_dev_name: {type: string}
        guest_mac: {type: string, nullable: true}
        rx_rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
        tx_rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
    NetworkOverride:
      type: object
      required: [iface_id, host_dev_name]
      properties:
        iface_id: {$ref: "#/components/schemas/Id"}
        host_dev_name: {type: string}
    PartialDrive:
      type: object
      required: [drive_id]
      properties:
        drive_id: {$ref: "#/components/schemas/Id"}
        path_on_host: {type: string}
        rate_limiter: {$ref: "#/components/schemas/RateLimiter"}
    PartialMachineConfiguration:
      type: object
      properties:
        vcpu_count: {type: integer, minimum: 1, maximum: 32}
        mem_size_mib: {type: integer, minimum: 2, maximum: 4194304}
        smt: {type: boolean}
        track_dirty_pages: {type: boolean, description: "Only given back: there are no diff snapshots"}
        huge_pages: {type: string, enum: [None], x-lacking: true}
        cpu_template: {type: string, enum: [None], x-lacking: true}
    PartialNetworkInterface:
      type: object
      required: [iface_id]
      properties:
        iface_id: {$ref: "#/components/schemas/Id"}
        rx_rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
        tx_rate_limiter: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/RateLimiter"}]}
    RateLimiter:
      type: object
      properties:
        bandwidth: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/TokenBucket"}]}
        ops: {nullable: true, type: object, allOf: [{$ref: "#/components/schemas/TokenBucket"}]}
    SnapshotCreate:
      type: object
      required: [snapshot_path, mem_file_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string}
        snapshot_type: {type: string, enum: [Full], x-lacking: true}
    SnapshotLoad:
      type: object
      required: [snapshot_path]
      properties:
        snapshot_path: {type: string}
        mem_file_path: {type: string, description: Give this or mem_backend}
        mem_backend: {$ref: "#/components/schemas/MemoryBackend"}
        resume_vm: {type: boolean, default: false}
        clock_realtime: {type: boolean, default: false}
        drive_overrides: {type: array, items: {$ref: "#/components/schemas/DriveOverride"}}
        network_overrides: {type: array, items: {$ref: "#/components/schemas/NetworkOverride"}}
        vsock_override: {$ref: "#/components/schemas/VsockOverride"}
        enable_diff_snapshots: {type: boolean, deprecated: true}
        track_dirty_pages: {type: boolean, description: "Only given back: there are no diff snapshots"}
    TokenBucket:
      type: object
      required: [size, refill_time]
      properties:
        size: {$ref: "#/components/schemas/Count"}
        refill_time: {type: integer, format: int64, minimum: 0, description: In milliseconds}
        one_time_burst: {$ref: "#/components/schemas/Count"}
    Version:
      type: object
      required: [firecracker_version]
      properties:
        firecracker_version: {type: string}
    Vm:
      type: object
      required: [state]
      properties:
        state: {type: string, enum: [Paused, Resumed]}
    Vsock:
      type: object
      required: [guest_cid, uds_path]
      properties:
        guest_cid: {type: integer, format: int64, minimum: 3}
        uds_path: {type: string}
        vsock_id: {type: string, deprecated: true}
    VsockOverride:
      type: object
      required: [uds_path]
      properties:
        uds_path: {type: string}
