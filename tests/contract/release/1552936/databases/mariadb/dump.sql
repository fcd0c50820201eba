/*M!999999\- enable the sandbox mode */ 
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `admin_sessions` (
  `digest` varchar(64) NOT NULL,
  `token` varchar(16) NOT NULL,
  `expires_at` double NOT NULL,
  PRIMARY KEY (`digest`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `alembic_version` (
  `version_num` varchar(32) NOT NULL,
  PRIMARY KEY (`version_num`)
) ENGINE=InnoDB DEFAULT CHARSET=latin1 COLLATE=latin1_swedish_ci;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `alembic_version` VALUES ('0001');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `daily_usage` (
  `token` varchar(16) NOT NULL,
  `day` varchar(10) NOT NULL,
  `model` varchar(255) NOT NULL,
  `requests` bigint(20) NOT NULL,
  `prompt_tokens` bigint(20) NOT NULL,
  `response_tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`token`,`day`,`model`),
  KEY `ix_daily_usage_day` (`day`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `daily_usage` VALUES ('','2026-12-25','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('98518c3da0ba','2026-12-25','test-model',1,10,5);
INSERT INTO `daily_usage` VALUES ('db33004f0851','2026-12-25','test-model',2,20,10);
INSERT INTO `daily_usage` VALUES ('ee151091157f','2026-12-25','test-model',1,10,5);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `drained_backends` (
  `backend` varchar(700) NOT NULL,
  PRIMARY KEY (`backend`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `drained_backends` VALUES ('spare');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `hourly_load` (
  `hour` bigint(20) NOT NULL,
  `requests` bigint(20) NOT NULL,
  `response_tokens` bigint(20) NOT NULL,
  PRIMARY KEY (`hour`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `hourly_load` VALUES (1798218000,5,25);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `prompts` (
  `id` bigint(20) NOT NULL AUTO_INCREMENT,
  `request_id` varchar(32) NOT NULL,
  `timestamp` double NOT NULL,
  `ip` varchar(64) NOT NULL,
  `token` varchar(16) DEFAULT NULL,
  `api` varchar(32) NOT NULL,
  `model` varchar(255) NOT NULL,
  `outcome` varchar(16) NOT NULL,
  `is_error` tinyint(1) NOT NULL,
  `status` int(11) NOT NULL,
  `backend_response_code` int(11) DEFAULT NULL,
  `charged` tinyint(1) NOT NULL,
  `prompt_tokens` int(11) NOT NULL,
  `response_tokens` int(11) NOT NULL,
  `queue_time` double DEFAULT NULL,
  `first_token_time` double DEFAULT NULL,
  `gen_time` double DEFAULT NULL,
  `backend_url` text DEFAULT NULL,
  `request_url` text DEFAULT NULL,
  `error` text DEFAULT NULL,
  `headers` longtext DEFAULT NULL,
  `parameters` longtext DEFAULT NULL,
  `prompt` longtext DEFAULT NULL,
  `response` longtext DEFAULT NULL,
  PRIMARY KEY (`id`),
  UNIQUE KEY `request_id` (`request_id`),
  KEY `ix_prompts_timestamp` (`timestamp`),
  KEY `ix_prompts_model` (`model`,`timestamp`),
  KEY `ix_prompts_outcome` (`outcome`,`timestamp`),
  KEY `ix_prompts_token` (`token`,`timestamp`),
  KEY `ix_prompts_ip` (`ip`,`timestamp`)
) ENGINE=InnoDB AUTO_INCREMENT=8 DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `prompts` VALUES (1,'0663787f6df132ad9d7aafcac1e2',1798219045.4009151,'192.0.2.1','db33004f0851','kobold','test-model','served',0,200,200,1,10,5,0.01369729800001096,0.001485680999962824,0.0017722070000445456,'http://127.0.0.1:20003','/api/v1/generate',NULL,'{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 0: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%');
INSERT INTO `prompts` VALUES (2,'0663787f6e4458c10fbc7b7c1cd6',1798219045.4221792,'192.0.2.1','ee151091157f','openai-chat','test-model','served',0,200,200,1,10,5,0.004557370000043193,0.0009383770000113145,0.002088969999931578,'http://127.0.0.1:20003','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 1: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%');
INSERT INTO `prompts` VALUES (3,'0663787f6e6748f1f74fbe37eb93',1798219045.431122,'192.0.2.1','98518c3da0ba','openai-completions','test-model','served',0,200,200,1,10,5,0.00040764300001683296,0.0005419540000275447,0.0011817120000614523,'http://127.0.0.1:20003','/openai/v1/completions',NULL,'{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 2: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%');
INSERT INTO `prompts` VALUES (4,'0663787f6e8134599088466a79a8',1798219045.4377575,'192.0.2.1',NULL,'ooba-websocket','test-model','served',0,200,200,1,10,5,0.0004189449999785211,0.000503573000059987,0.0009467520000043805,'http://127.0.0.1:20003','/api/v1/stream',NULL,'{\"host\":\"127.0.0.1:20004\",\"upgrade\":\"websocket\",\"connection\":\"Upgrade\",\"sec-websocket-version\":\"13\",\"sec-websocket-extensions\":\"permessage-deflate; client_max_window_bits\",\"x-forwarded-for\":\"192.0.2.1\",\"user-agent\":\"Python/3.11 websockets/17.4\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','Request 3: Zoë\'s \"llama\" 🦙;\n\\ 100%','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%');
INSERT INTO `prompts` VALUES (5,'0663787f6e9184840f25fc446a3a',1798219045.4419317,'192.0.2.1','2920cd43e623','openai-chat','','refused',1,401,NULL,0,0,0,NULL,NULL,NULL,NULL,'/openai/v1/chat/completions','expired_api_key: This API key has expired.','{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1}','[{\"role\":\"user\",\"content\":\"Request 4: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]',NULL);
INSERT INTO `prompts` VALUES (6,'0663787f6e9b9ab81a0cb2882ac5',1798219045.4445148,'192.0.2.1','af699ecaef77','openai-chat','test-model','refused',1,400,400,0,0,0,0.0007507960000339153,NULL,0.001107213000068441,'http://127.0.0.1:20003','/openai/v1/chat/completions','invalid_request: The engine refused the request: The engine failed.','{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1}','[{\"role\":\"user\",\"content\":\"Request 5: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]',NULL);
INSERT INTO `prompts` VALUES (7,'0663787f7bb42bf7fb82cfd7d1ad',1798219046.3027773,'192.0.2.1','db33004f0851','openai-chat','test-model','served',0,200,200,1,10,5,0.0005746049999970637,0.0020103630000676276,0.002196101000095041,'http://127.0.0.1:20003','/openai/v1/chat/completions',NULL,'{\"host\":\"127.0.0.1:20004\",\"accept-encoding\":\"identity\",\"x-forwarded-for\":\"192.0.2.1\"}','{\"max_tokens\":5,\"n\":1,\"stop\":[]}','[{\"role\":\"user\",\"content\":\"Request 6: Zoë\'s \\\"llama\\\" 🦙;\\n\\\\ 100%\"}]','Reply: Zoë\'s \"llama\" 🦙;\n\\ 100%');
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `token_auth` (
  `token` varchar(700) NOT NULL,
  `priority` int(11) DEFAULT 9999,
  `name` varchar(255) DEFAULT NULL,
  `max_uses` bigint(20) DEFAULT NULL,
  `daily_tokens` bigint(20) DEFAULT NULL,
  `requests_per_minute` int(11) DEFAULT NULL,
  `simultaneous` int(11) DEFAULT NULL,
  `models` text DEFAULT NULL,
  `expires_at` double DEFAULT NULL,
  `moderated` tinyint(1) DEFAULT 1,
  `admin` tinyint(1) DEFAULT 0,
  `revoked` tinyint(1) DEFAULT 0,
  `created_at` double DEFAULT NULL,
  PRIMARY KEY (`token`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `token_auth` VALUES ('sha256:2920cd43e6238a8764c093572149a240d19a36ce0b561f7815393e441cc9b242',100,'expired',NULL,NULL,NULL,NULL,NULL,1577836800,1,0,0,1798219042.7310047);
INSERT INTO `token_auth` VALUES ('sha256:54a18add73c409fd734a9d352eff232a1167b5e9c50fe4a2e1b89c7fe6a6fbcd',100,'narrow',NULL,NULL,NULL,NULL,'other-model',NULL,1,0,0,1798219040.4813914);
INSERT INTO `token_auth` VALUES ('sha256:98518c3da0ba4e80c2a40de67d7e617e90f1022ba50b4894bdd29aca5d467176',100,'revoked',NULL,NULL,NULL,NULL,NULL,NULL,1,0,1,1798219041.6159673);
INSERT INTO `token_auth` VALUES ('sha256:af699ecaef77ca12bc1ae6bc6115e102ffd5f46592a36a9975c741507b299552',0,'admin',NULL,NULL,NULL,NULL,NULL,NULL,0,1,0,1798219037.6597207);
INSERT INTO `token_auth` VALUES ('sha256:db33004f0851b9445dde69cc05f3f35102701a5bfe128888432350911fc25ad9',7,'counted',4,NULL,50,2,NULL,32472144000,1,0,0,1798219038.4507434);
INSERT INTO `token_auth` VALUES ('sha256:ee151091157fd24f58babc101dd968a8f58a3829d67f2c2c2fc7b2186a0f1d27',100,'daily',NULL,45,NULL,NULL,NULL,NULL,1,0,0,1798219039.3637385);
/*!40101 SET @saved_cs_client     = @@character_set_client */;
/*!40101 SET character_set_client = utf8mb4 */;
CREATE TABLE `visitors` (
  `client` varchar(64) NOT NULL,
  `last_seen` double NOT NULL,
  PRIMARY KEY (`client`),
  KEY `ix_visitors_last_seen` (`last_seen`)
) ENGINE=InnoDB DEFAULT CHARSET=utf8mb4 COLLATE=utf8mb4_bin;
/*!40101 SET character_set_client = @saved_cs_client */;
INSERT INTO `visitors` VALUES ('ee151091157f',1798219045.4221792);
INSERT INTO `visitors` VALUES ('98518c3da0ba',1798219045.431122);
INSERT INTO `visitors` VALUES ('192.0.2.1',1798219045.4377575);
INSERT INTO `visitors` VALUES ('db33004f0851',1798219046.3027773);
